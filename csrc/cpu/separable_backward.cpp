// The separable backward, one tile of the input at a time.
#include <cstring>

#include "cpu/matrix.h"
#include "cpu/pairs.h"
#include "cpu/separable.h"
#include "cpu/sums.h"
#include "cpu/threads.h"

namespace fastdw::cpu {
namespace {

// The gradient of the intermediate under one tile: a matrix for each copy. As the tiles go down an
// image, the rows that two of them share are moved up, not computed again.
class MiddleWindow {
 public:
  MiddleWindow(const Kernels& kernels, Index copies, bool bf16)
      : kernels_(kernels), copies_(copies), bf16_(bf16) {}

  // Returns whether the rows above `first_new` are already filled in.
  bool open(const Box& box, Index first_new) {
    const Index column = matrix_pitch(box, bf16_), row = length(box.columns) * column;
    const Index size = length(box.rows) * row;
    const bool follows = size <= copy_size_ && box.sample == box_.sample &&
                         box.channels.begin == box_.channels.begin &&
                         box.columns.begin == box_.columns.begin &&
                         box.columns.end == box_.columns.end && first_new == box_.rows.end &&
                         box.rows.begin >= box_.rows.begin;
    copy_size_ = std::max(copy_size_, size);
    data_ = buffer_.reserve(copies_ * copy_size_);
    for (Index copy = 0; follows && copy < copies_; ++copy) {
      float* const top = data_ + copy * copy_size_;
      std::memmove(top, top + (box.rows.begin - box_.rows.begin) * row,
                   (first_new - box.rows.begin) * row * sizeof(float));
    }
    box_ = box;
    return follows;
  }

  // Of one copy and some of the channels.
  View view(const Box& part) const {
    return scratch_view(box_, data_ + part.copy * copy_size_, matrix_pitch(box_, bf16_),
                        kernels_.lanes >> bf16_, bf16_)
        .past_channels(part.channels.begin - box_.channels.begin);
  }

 private:
  const Kernels& kernels_;
  const Index copies_;
  const bool bf16_;
  Buffer buffer_;
  float* data_ = nullptr;
  Index copy_size_ = 0;
  Box box_{-1, 0, {}, {}, {}};
};

}  // namespace

// The partial sums of the pointwise gradients. A slab holds those of the bias, then for each copy
// and group of input channels a matrix with a row for each output channel.
class Separable::Sums {
 public:
  Sums(const Separable& separable, Index slabs, void* grad_weight)
      : separable_(separable),
        slabs_(slabs),
        grad_weight_(grad_weight),
        padded_(round_up(g_.channels, kernels_.lanes)),
        bias_size_(round_up(g_.pointwise, kernels_.lanes)),
        size_(bias_size_ + (grad_weight ? g_.multiplier * padded_ * g_.pointwise : 0)),
        data_(buffer_.reserve(slabs * size_)) {
    for (Index slab = 0; slab < slabs; ++slab) std::fill_n(bias(slab), bias_size_, 0.0f);
  }

  float* bias(Index slab) const { return data_ + slab * size_; }

  View weight(Index slab, const Box& box) const {
    const Index offset = bias_size_ + (box.copy * padded_ + box.channels.begin) * g_.pointwise;
    return {bias(slab) + offset, 0, round_up(length(box.channels), kernels_.lanes), kernels_.lanes};
  }

  void finish(const Split& groups, void* grad_bias) const {
    if (grad_bias) {
      add_slabs(kernels_, data_, bias_size_, size_, slabs_);
      separable_.move_bias(unstage, grad_bias, data_);
    }
    if (!grad_weight_) return;
    parallel_for(g_.pointwise, threads_for(0.25 * slabs_ * size_), [&](Range rows) {
      for (Index part = 0; part < g_.multiplier * groups.parts; ++part) {
        const Box box = {0, part / groups.parts, {0, 1}, rows, groups[part % groups.parts]};
        const View sums = weight(0, box);
        add_slabs(kernels_, sums.corner(box), length(rows) * sums.column, size_, slabs_);
        unstage(kernels_, separable_.weight_image(grad_weight_), box, sums);
      }
    });
  }

 private:
  const Separable& separable_;
  const Kernels& kernels_ = separable_.kernels_;
  const Geometry& g_ = separable_.geometry_;
  const Index slabs_;
  void* const grad_weight_;
  const Index padded_, bias_size_, size_;
  Buffer buffer_;
  float* const data_;
};

// One thread's part of the pass.
class Separable::Backward {
 public:
  Backward(const Separable& separable, const BackwardTensors& t, float* filters,
           const Weights& weights, const Neighbour& before, const Neighbour& after,
           const Sums& sums, bool lone, bool whole_rows)
      : s_(separable),
        t_(t),
        weights_(weights),
        after_(after),
        sums_(sums),
        lone_(lone),
        // The output gradient is also read along its columns, whose step must suit the cache.
        in_place_(t.kept || (whole_rows && (s_.paired_ || g_.pointwise % 128 != 0))),
        worker_(s_.depthwise_, t.input, before, filters, s_.has_bf16_middle()),
        gradients_(s_.depthwise_, t.input, before, filters, t.grad_input, t.grads.filters,
                   t.grads.middle_bias, s_.has_bf16_middle()) {}

  void run(const Box& tile, const Box* next, SlabTile now, bool last, float* depthwise_sums) {
    const Stencil& stencil = s_.depthwise_.backward_stencil();
    const Box window = stencil.window(tile), share = stencil.share(tile);
    if (t_.passes()) {
      Box above = window, beside = share;
      above.rows.end = share.rows.begin;
      beside.columns = {window.columns.begin, share.columns.begin};
      if (!middle_.open(window, share.rows.begin)) pointwise(above, nullptr, nullptr, nullptr);
      pointwise(beside, nullptr, nullptr, nullptr);
    }
    if (t_.grads.pointwise && now.first && pixels(share) == 0) clear_sums(share, now.slab);
    const Box next_share = next ? stencil.share(*next) : Box{};
    pointwise(share, &now, &tile, pixels(next_share) ? &next_share : nullptr);
    if (last) lone_sums_.write();
    if (!t_.passes()) return;
    gradients_.add(tile, std::max<Index>(s_.depthwise_.chunk_channels(pixels(tile)), 64),
                   depthwise_sums, now, [&](const Box& part) { return middle_.view(part); });
  }

 private:
  // The residual's gradient is unstaged, which takes floats.
  Image gradient_image(const void* data, bool in_place) const {
    const Image image = s_.output_image(data, in_place && s_.outputs_in_place());
    return t_.grad_residual ? as_floats(image) : image;
  }

  Box outputs_of(const Box& box) const {
    return {box.sample, 0, box.rows, box.columns, {0, g_.pointwise}};
  }

  Box weights_of(const Box& box) const {
    return {0, box.copy, {0, 1}, {0, g_.pointwise}, box.channels};
  }

  View weight_sums(const Box& box, Index slab) {
    return lone_ ? lone_sums_.open(weights_of(box), matrix_view) : sums_.weight(slab, box);
  }

  void clear_sums(Box box, Index slab) {
    for (; box.copy < g_.multiplier; ++box.copy) {
      const View sums = weight_sums(box, slab);
      std::fill_n(sums.origin, g_.pointwise * sums.column, 0.0f);
    }
  }

  // Passes a box back through the pointwise step. If it is the share of `tile`, it also counts
  // towards that step's own gradients.
  void pointwise(Box box, const SlabTile* now, const Box* tile, const Box* next) {
    if (pixels(box) == 0) return;
    const Box outputs = outputs_of(box);
    const View grad = t_.kept ? after_.read_passed_back(
                                    grads_, outputs, kept_.read(outputs, matrix_view), matrix_view)
                              : grads_.read(outputs, matrix_view);
    const Factor by_outputs = t_.passes() ? across_.across(grad, outputs) : Factor{};
    if (now && t_.grad_residual && now->group == 0)
      unstage(kernels_, s_.output_image(t_.grad_residual, false), outputs, grad);
    if (now && t_.grad_bias && now->group == 0)
      add_pixels(kernels_, outputs, grad, sums_.bias(now->slab), kernels_.lanes);
    const Activation activation = s_.fusion_.middle;
    const bool sums = now && t_.grads.pointwise;
    const bool gated = t_.passes() && activation != Activation::kIdentity;
    for (; box.copy < g_.multiplier; ++box.copy, next = tile = nullptr) {
      const View before = sums || gated ? worker_.convolve(box, next) : View{};
      if (sums) {
        const View middle = gated ? view_like(kernels_, before, box, activated_) : before;
        activate(kernels_, activation, box, middle, before);
        const View out = weight_sums(box, now->slab);
        const auto [left, depth] = grads_down_.down(grad, outputs);
        multiply(kernels_,
                 {left.corner(box), 1, left.column, out.origin, out.column, kernels_.lanes,
                  g_.pointwise, depth, !now->first, s_.paired_},
                 middle_down_.down(middle, box).view, box, worker_.lookahead());
      }
      if (!t_.passes()) continue;
      if (tile) gradients_.expect(*tile, false, worker_.lookahead());
      if (next) grads_.expect(outputs_of(*next), worker_.lookahead());
      if (next && t_.kept) kept_.expect(outputs_of(*next), worker_.lookahead());
      const View out = middle_.view(box);
      const Index rows = out.row == length(box.columns) * out.column ? length(box.rows) : 1;
      for (Index y = box.rows.begin, x = box.columns.begin; y < box.rows.end; y += rows) {
        weights_.multiply(
            {by_outputs.view.at(y, x), by_outputs.view.column, 1, out.at(y, x), out.column,
             out.block, rows * length(box.columns), by_outputs.depth, false, s_.paired_, out.bf16},
            weights_of(box), worker_.lookahead());
      }
      if (gated) pass_back(kernels_, activation, box, out, before, out);
    }
  }

  const Separable& s_;
  const Kernels& kernels_ = s_.kernels_;
  const Geometry& g_ = s_.geometry_;
  const BackwardTensors& t_;
  const Weights& weights_;
  const Neighbour& after_;
  const Sums& sums_;
  const bool lone_, in_place_;
  Depthwise::Worker worker_;
  Depthwise::Gradients gradients_;
  MiddleWindow middle_{kernels_, g_.multiplier, s_.has_bf16_middle()};
  Window grads_{kernels_, gradient_image(t_.grad_output, in_place_)};
  Window kept_{kernels_, gradient_image(t_.kept, true)};
  Pairing across_{kernels_, s_.paired_}, grads_down_{kernels_, s_.paired_},
      middle_down_{kernels_, s_.paired_};
  Window lone_sums_{kernels_, s_.weight_image(t_.grads.pointwise)};
  Buffer activated_;
};

// Groups are of input channels, and each stages the output gradient again.
Tiling Separable::backward_tiling() const {
  const Geometry& g = geometry_;
  const Stencil& stencil = depthwise_.backward_stencil();
  Tiling tiles(g.batch, stencil,
               channel_split(kernels_, g.channels, panel_width(kernels_, g.channels)));
  tiles.groups.limit_to(kDepth);
  tiles.rows.unit = std::min(g.height.stride, g.height.size);
  tiles.limit_pixels(
      std::min(tile_pixels(tiles.groups.longest()), kMostSlabPixels) * inputs_per_output(),
      stacked_pixels() * inputs_per_output());
  // A tile must pay for computing the halo beside it, and for moving the one above it.
  const Index least_columns = 4 * (stencil.width.span() - 1);
  const Index least_rows = (stencil.height.span() - 1) / 4;
  if (tiles.columns.longest() < least_columns) tiles.columns.limit_to(least_columns);
  if (tiles.rows.longest() < least_rows) tiles.rows.limit_to(least_rows);
  return tiles;
}

void Separable::backward(const BackwardTensors& t) const {
  const Geometry& g = geometry_;
  const Filters& layout = depthwise_.filters();
  const Index threads = threads_for(2 * cycles());
  advise_huge_pages(t.grad_input, input_bytes(g));
  advise_huge_pages(t.grad_residual, output_bytes(g));
  if (planar_backward_ && !t.pull) return planar_backward_->run(t, threads);

  // Tiles and slabs fix the order of the sums, so only the groups may depend on the thread count.
  Tiling tiles = backward_tiling();
  const Split slabs = plan_product_slabs(tiles.tiles(), tiles.groups.parts,
                                         ceil_div(tiles.tile_pixels(), inputs_per_output()),
                                         std::min(g.channels * g.multiplier, g.pointwise));
  if (slabs.parts * tiles.groups.units() < threads)  // Narrower panels are a little slower.
    tiles.groups.unit = std::min(tiles.groups.unit, 2 * kernels_.lanes);
  spread(tiles.groups, slabs.parts, threads, slabs.parts * g.channels < 16 * threads ? 16 : 32);

  // A lone slab needs no partial sums of the weight: each group goes straight to the gradient.
  const bool lone = slabs.parts == 1 && g.multiplier == 1;
  const Sums sums(*this, slabs.parts, lone ? nullptr : t.grads.pointwise);
  const Weights weights(kernels_, weight_image(t.weights.pointwise), g.multiplier, g.channels,
                        tiles.groups.unit, t.passes() && tiles.tiles() > 1, paired_);
  Buffer filter_buffer, partial_buffer;
  float* const filters = layout.pack(t.weights.filters, t.weights.middle_bias, filter_buffer);
  float* const partials = partial_buffer.reserve(slabs.parts * layout.size());

  Neighbour before = Neighbour::before(
      kernels_, depthwise_.input_side(depthwise_.backward_stencil()), fusion_, t.table);
  const Neighbour after = Neighbour::after(kernels_, output_side(), fusion_, t.pull);
  before.reserve_sums(slabs.parts);

  parallel_take(slabs.parts * tiles.groups.parts, threads, [&](Queue& items) {
    Backward pass(*this, t, filters, weights, before, after, sums, lone, tiles.columns.parts == 1);
    for_slab_tiles(slabs, tiles.groups.parts, items, [&](SlabTile now, const SlabTile* then) {
      const Box next = then ? tiles.box(then->tile, then->group) : Box{};
      pass.run(tiles.box(now.tile, now.group), then ? &next : nullptr, now, !then || then->first,
               partials + now.slab * layout.size());
    });
  });
  sums.finish(tiles.groups, t.grad_bias);
  before.finish_sums(t.sums);
  if (t.grads.filters || t.grads.middle_bias)
    layout.unpack(partials, slabs.parts, t.grads.filters, t.grads.middle_bias);
}

}  // namespace fastdw::cpu
