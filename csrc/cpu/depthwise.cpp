#include "cpu/depthwise.h"

#include <optional>

#include "cpu/threads.h"

namespace fastdw::cpu {
namespace {

// Sizes in floats. A window fits the second-level cache, with room for the next when that is
// prefetched. Transposed planes are read in short runs, and are fastest near the first level.
constexpr Index kWindowFloats = 64 << 10;
constexpr Index kPrefetchedFloats = 8 << 10;
constexpr Index kPlaneWindowFloats = 12 << 10;
constexpr Index kPlaneGroupFloats = 4 << 10;

// A tile or slab of this many pixels pays for its halo and its partial sums.
constexpr Index kLeastPixels = 256;

// An upright tile takes this much of each row, but enough columns to pay for the halo of a copy.
constexpr Index kBandFloats = 8 << 10;
constexpr Index kLeastBandColumns = 12;

// The processor's own prefetcher follows this many runs of this many floats.
constexpr Index kMostStreams = 15, kMostWideStreams = 20, kMostBusyStreams = 8;
constexpr Index kStreamFloats = 768;

bool can_work_in_place(const Kernels& kernels, const Geometry& g, const Fusion& fusion) {
  // A bare problem's input goes straight to the product, which must then take pairs too.
  const bool is_even = g.channels % 2 == 0 && (!fusion.bare || g.pointwise % 2 == 0);
  const bool reads_bf16 = kernels.has_bf16 && g.dtype == Dtype::kBfloat16 && is_even;
  return (g.dtype == Dtype::kFloat32 || reads_bf16) && g.channels_last && g.multiplier == 1 &&
         g.channels >= kernels.lanes;
}

// Whether a few rows should be read side by side, in the order of memory, where they lie. That
// makes a 3x3 pass 1.1 to 1.6x faster. Larger filters gain only in wide builds, but for a 5x5
// backward, and not where rows or pixels are a large power of two apart.
bool suits_upright(const Kernels& kernels, const Geometry& g, const Fusion& fusion, bool backward) {
  if (!can_work_in_place(kernels, g, fusion) || g.channels < kLineFloats) return false;
  // Behind a long matrix product, the next tile is better fetched whole.
  const Index room = is_wide(kernels) ? 16 : 1;
  const bool is_light = g.pointwise <= 64 * room && g.width.out * g.channels <= kBandFloats * room;
  if (g.pointwise && (!is_light || stackable(g) > 1)) return false;
  const Index strip = g.height.out / g.height.dilation;
  if (g.height.taps == 1 || g.height.taps > kMaxStripTaps) return false;
  if (strip < std::min<Index>(6, g.width.out)) return false;
  const bool spreads =
      g.channels % (is_wide(kernels) ? 512 : 256) != 0 && g.width.size * g.channels % 1024 != 0;
  return taps(g) <= 9 ||
         (spreads && (is_wide(kernels) ? taps(g) <= 49 : backward && taps(g) <= 25));
}

// An fp32 3x3 forward has too little arithmetic to wait for many long runs from memory. With fewer,
// it is about 1.2x faster, and up to 1.9x at a stride of two.
Index most_streams(const Kernels& kernels, const Geometry& g, bool backward) {
  if (!is_wide(kernels)) return kMostStreams;
  const bool is_light =
      !backward && g.dtype == Dtype::kFloat32 && taps(g) <= 9 && g.height.taps <= 3;
  const bool is_far = outgrows_cache((input_bytes(g) + output_bytes(g)) / 2);
  const bool is_long = g.channels * g.height.stride * g.width.stride >= 256;
  return is_light && is_far && is_long ? kMostBusyStreams : kMostWideStreams;
}

// Fewer channels than lanes can be read in place too, with the next pixels in the spare lanes. That
// holds for all but the last row of the batch.
bool reads_past_pixels(const Kernels& kernels, const Geometry& g, const Fusion& fusion) {
  return g.dtype == Dtype::kFloat32 && g.channels_last && g.multiplier == 1 &&
         !fusion.maps_input() && g.channels < kernels.lanes &&
         g.width.size * g.channels >= kernels.lanes;
}

// Pixels a page apart all share one set of the cache, so the source of a strip is copied.
bool crowds_cache(const Kernels& kernels, const Geometry& g) {
  return g.channels % 1024 == 0 && !is_wide(kernels) && g.width.stride == 1;
}

// Whether kernels should work on the tensors where they lie. The more taps read a block, the sooner
// a compact copy pays.
bool works_in_place(const Kernels& kernels, const Geometry& g, const Fusion& fusion) {
  // The input is then a matrix of whole blocks, whose columns must spread over the cache.
  if (fusion.bare)
    return can_work_in_place(kernels, g, fusion) && g.channels % kernels.lanes == 0 &&
           (fusion.normalises || g.channels * element_size(g.dtype) % 256 != 0);
  if (suits_upright(kernels, g, fusion, false)) return true;
  if (!can_work_in_place(kernels, g, fusion)) return false;
  if (taps(g) > 25) return is_wide(kernels) && is_one_row(g) && g.channels % 512 != 0;
  if (g.height.taps == 1) return true;
  if (taps(g) > 9) return g.channels % 256 != 0;
  return g.channels % 1024 != 0 || is_wide(kernels);
}

// Whether a copy should keep each pixel's channels together. Under a short filter, scattering many
// blocks costs up to a fifth more than it saves.
bool stages_pixelwise(const Kernels& kernels, const Geometry& g) {
  return g.channels_last && g.multiplier == 1 && g.channels >= 256 &&
         (taps(g) <= 9 || (g.height.taps == 1 && !is_wide(kernels)));
}

}  // namespace

Depthwise::Depthwise(const Kernels& kernels, const Geometry& g, const Fusion& fusion)
    : kernels_(kernels),
      geometry_(g),
      fusion_(fusion),
      in_place_(works_in_place(kernels, g, fusion)),
      pixelwise_(!in_place_ && stages_pixelwise(kernels, g)),
      filters_(kernels, g, filter_dtype(g, fusion), in_place_),
      forward_(kernels, g, false, suits_upright(kernels, g, fusion, false)),
      backward_(kernels, g, true, suits_upright(kernels, g, fusion, true)) {}

double Depthwise::cycles() const {
  const Geometry& g = geometry_;
  const double inputs = g.height.size * g.width.size,
               outputs = g.multiplier * g.height.out * g.width.out;
  return g.batch * ceil_div(g.channels, kernels_.lanes) *
         (3 * inputs + (2 + taps(g) / 2.0) * outputs);
}

Image Depthwise::input_image(const void* data) const {
  const Geometry& g = geometry_;
  return dense_image(kernels_, data, g.dtype, g.channels_last, g.channels, 1, g.height.size,
                     g.width.size, in_place_, pixelwise_);
}

Image Depthwise::output_image(const void* data) const {
  const Geometry& g = geometry_;
  return dense_image(kernels_, data, g.dtype, g.channels_last, g.channels, g.multiplier,
                     g.height.out, g.width.out, in_place_, pixelwise_);
}

Image Depthwise::as_seen_by(const Stencil& stencil, Image image, bool bf16) const {
  const Geometry& g = geometry_;
  if (!bf16) image = as_floats(image);
  const Index bytes = input_bytes(g) + output_bytes(g);
  // A wide row is read as streams too, which need no help while they come from a cache.
  image.far = stencil.upright ? outgrows_cache(bytes)
                              : is_wide(kernels_) && is_streamed() && taps(g) <= kMaxStripTaps &&
                                    outgrows_cache(bytes / 4);
  return image;
}

// A source that is `activated` is copied in any case.
Image Depthwise::as_source_of(const Stencil& stencil, Image image, bool activated) const {
  if (stencil.upright && !activated && crowds_cache(kernels_, geometry_))
    image.in_place = false, image.pixelwise = true;
  return as_seen_by(stencil, image, true);
}

// How many channels of a tile to take at a time. Channels-last runs should be long. A source that
// is `activated` is copied, even where it could be used in place.
Index Depthwise::chunk_channels(Index pixels, bool activated) const {
  if (forward_.upright && activated) return 1024;
  if (geometry_.channels_last && in_place_ && !activated) return 4096;
  if (geometry_.channels_last) return has_long_filter() ? 128 : 256;
  return std::max<Index>(1, kPlaneGroupFloats / kernels_.lanes / pixels) * kernels_.lanes;
}

// Whether a wide build spends longer on a copied window than on fetching it.
bool Depthwise::has_long_filter() const {
  return is_wide(kernels_) && !in_place_ && taps(geometry_) > 25 && !geometry_.pointwise;
}

// Whether each pixel under a strip is a run that the processor's own prefetcher follows.
bool Depthwise::is_streamed() const {
  return in_place_ && geometry_.height.taps == 1 && geometry_.channels >= kStreamFloats;
}

// Whether a pass over this many bytes should fetch each tile ahead.
bool Depthwise::looks_ahead(const Stencil& stencil, Index bytes) const {
  const bool is_copied_row = has_long_filter() && is_one_row(geometry_) && geometry_.channels_last;
  return outgrows_cache(bytes >> is_copied_row) && !stencil.upright && !is_streamed();
}

Tiling Depthwise::tiling(const Stencil& stencil, bool far, bool activated) const {
  const Geometry& g = geometry_;
  // Groups of 32 channels keep threads out of each other's cache lines.
  Tiling tiles(g.batch, stencil,
               channel_split(kernels_, g.channels, g.channels_last ? 32 : kernels_.lanes));
  const Index planes = kPlaneWindowFloats * (is_wide(kernels_) && !stencil.width.backward ? 2 : 1);
  if (!g.channels_last) tiles.limit_window(stencil, planes / kernels_.lanes);
  tiles.groups.limit_to(chunk_channels(tiles.tile_pixels(), activated));
  const Index channels = tiles.groups.longest();
  if (stencil.upright) {
    // One strip high, and no more rows at a time than the prefetcher can follow.
    const Index limit = strip_limit(kernels_, g.width.size * g.channels >> reads_bf16());
    const bool whole = limit == kMaxStripLength && tiles.rows.size <= stencil.strip_span();
    const Index step = stencil.strip_step();
    const Index best = !is_wide(kernels_) ? kShortStrip : g.height.taps > 3 ? kMaxStripLength : 10;
    const Index streams = most_streams(kernels_, g, stencil.height.backward);
    const Index followed = stencil.height.targets_within(streams * g.height.dilation);
    if (!whole || streams == kMostBusyStreams)
      tiles.rows.limit_to(std::min({std::min(limit, best) * step, stencil.strip_span(), followed}));
    const Index room = std::max(kBandFloats / channels,
                                kLeastBandColumns * (is_wide(kernels_) && !activated ? 2 : 1));
    tiles.columns.limit_to(std::min(room, kMostSlabPixels / tiles.rows.longest()));
  } else if (g.channels_last) {
    tiles.limit_window(stencil, kWindowFloats / (far || pixelwise_ ? 2 : 1) / channels);
    // In place a halo costs nothing, so a tile can be just what is fetched ahead.
    if (in_place_ && far && !activated) {
      const Index across = stencil.width.backward ? 1 : g.width.stride,
                  down = stencil.height.backward ? 1 : g.height.stride;
      const Index room = kPrefetchedFloats / channels / across;
      if (2 * tiles.columns.size > 3 * room)
        tiles.columns.limit_to(room);  // Whole rows stream best.
      tiles.rows.limit_to(room / down / tiles.columns.longest());
    }
  }
  return tiles;
}

// Tiles and slabs fix the order of the sums, so only the groups may depend on the thread count.
Split Depthwise::slabs_of(Tiling& tiles, Index threads) const {
  const Geometry& g = geometry_;
  while (tiles.items() < kMostThreads && tiles.refine(kLeastPixels, g.channels)) {
  }
  const Split slabs =
      plan_slabs(tiles.tiles(), tiles.groups.parts, ceil_div(kLeastPixels, tiles.tile_pixels()),
                 std::max(kMostSlabPixels, 32 * taps(g)) / tiles.tile_pixels());
  if (g.channels_last && slabs.parts * tiles.groups.units() < threads)
    tiles.groups.unit = kLineBytes / element_size(g.dtype);
  spread(tiles.groups, slabs.parts, threads, 1);
  return slabs;
}

void Depthwise::forward(const ForwardTensors& t) const {
  const Geometry& g = geometry_;
  const Index threads = threads_for(cycles());
  const bool far = looks_ahead(forward_, input_bytes(g) + output_bytes(g));
  advise_huge_pages(t.output, output_bytes(g));
  advise_huge_pages(t.preactivation, output_bytes(g));
  Buffer buffer;
  float* const filters = filters_.pack(t.weights.filters, t.bias, buffer);
  const auto start = t.bias ? Stencil::Start::kBias : Stencil::Start::kZero;
  const Neighbour before = Neighbour::before(kernels_, input_side(forward_), fusion_, t.table);

  Tiling tiles = tiling(forward_, far, fusion_.maps_input());
  if (!t.moments) {
    if (!g.channels_last) spread(tiles.groups, tiles.tiles(), threads, 1);
    tiles.spread(threads, 32, 1);
  }
  const Split slabs = t.moments ? slabs_of(tiles, threads) : single_slabs(tiles.tiles());
  std::optional<Measure> measure;
  if (t.moments) measure.emplace(kernels_, output_side(forward_), slabs.parts);
  // Items follow the order of memory: a run of tiles goes by before the next group starts.
  const Index run = g.channels_last || measure ? 1 : tiles.tiles() / g.batch,
              groups = tiles.groups.parts;
  const auto box_of = [&](const SlabTile& place) {
    const Index item = place.tile * groups + place.group;
    return tiles.box(item / run / groups * run + item % run, item / run % groups);
  };
  const bool overreads = reads_past_pixels(kernels_, g, fusion_);
  Image input = as_source_of(forward_, input_image(t.input), fusion_.maps_input());
  input.in_place |= overreads;

  parallel_take(slabs.parts * groups, threads, [&](Queue& items) {
    Window source(kernels_, input), last(kernels_, input_image(t.input)),
        target(kernels_, as_seen_by(forward_, output_image(t.output), forward_.writes_once())),
        kept(kernels_, as_seen_by(forward_, output_image(t.preactivation), forward_.writes_once()));
    Sweeps sweeps;
    for_slab_tiles(slabs, groups, items, [&](SlabTile now, const SlabTile* then) {
      bool look_ahead = far && then;
      filters_.for_chunks(box_of(now), g.channels, [&](Box box) {
        const Box read = forward_.window(box);
        const bool is_last =
            overreads && read.sample + 1 == g.batch && read.rows.end == g.height.size;
        const View window = before.read(is_last ? last : source, read);
        for (; box.copy < g.multiplier; ++box.copy) {
          const View& result = target.open(box);
          const View& sums = t.preactivation ? kept.open(box) : result;
          forward_.convolve(sweeps, box, window, sums, filters_.view(filters, box), start);
          if (std::exchange(look_ahead, false)) {
            const Box next = box_of(*then);
            source.expect(forward_.window(next), sweeps.lookahead);
            target.expect(next, sweeps.lookahead);
            if (t.preactivation) kept.expect(next, sweeps.lookahead);
          }
          sweeps.run(kernels_, box);
          activate(kernels_, fusion_.output, box, result, sums);
          kept.write();
          target.write();
          if (measure) measure->add(target, box, now.slab, now.first);
        }
      });
    });
  });
  if (measure) measure->finish(t.moments);
}

void Depthwise::backward(const BackwardTensors& t) const {
  const Geometry& g = geometry_;
  const Index threads = threads_for(2 * cycles());
  const bool far = looks_ahead(backward_, 2 * input_bytes(g) + output_bytes(g));
  advise_huge_pages(t.grad_input, input_bytes(g));

  Tiling tiles = tiling(backward_, far, t.kept);
  const Split slabs = slabs_of(tiles, threads);
  Neighbour before = Neighbour::before(kernels_, input_side(backward_), fusion_, t.table);
  const Neighbour after = Neighbour::after(kernels_, output_side(backward_), fusion_, t.pull);
  before.reserve_sums(slabs.parts);
  const bool sums = t.grads.filters || t.grad_bias;
  Buffer filter_buffer, partial_buffer;
  float* const filters =
      t.grad_input ? filters_.pack(t.weights.filters, nullptr, filter_buffer) : nullptr;
  const Index slab_size = sums ? filters_.size() : 0;
  float* const partials = partial_buffer.reserve(slabs.parts * slab_size);

  parallel_take(slabs.parts * tiles.groups.parts, threads, [&](Queue& items) {
    Window source(kernels_, as_source_of(backward_, output_image(t.grad_output), t.kept)),
        kept(kernels_, output_image(t.kept));
    Gradients gradients(*this, t.input, before, filters, t.grad_input, t.grads.filters, t.grad_bias,
                        true);
    for_slab_tiles(slabs, tiles.groups.parts, items, [&](SlabTile now, const SlabTile* then) {
      bool look_ahead = far && then;
      const auto window_of = [&](const Box& box) {
        const View window =
            t.kept ? after.read_passed_back(source, box, kept.read(box)) : source.read(box);
        if (std::exchange(look_ahead, false)) {
          const Box next = tiles.box(then->tile, then->group);
          source.expect(backward_.window(next), gradients.lookahead());
          if (t.kept) kept.expect(backward_.window(next), gradients.lookahead());
          gradients.expect(next, true, gradients.lookahead());
        }
        return window;
      };
      gradients.add(tiles.box(now.tile, now.group), g.channels, partials + now.slab * slab_size,
                    now, std::cref(window_of));
    });
  });
  if (sums) filters_.unpack(partials, slabs.parts, t.grads.filters, t.grad_bias);
  before.finish_sums(t.sums);
}

Depthwise::Gradients::Gradients(const Depthwise& depthwise, const void* input,
                                const Neighbour& before, float* filters, void* grad_input,
                                bool weight, bool bias, bool bf16)
    : depthwise_(depthwise),
      before_(before),
      filters_(filters),
      input_(grad_input),
      weight_(weight),
      bias_(bias),
      reads_input_(weight || (grad_input && !before.is_identity())),
      inputs_(depthwise.kernels_,
              depthwise.as_seen_by(depthwise.backward_, depthwise.input_image(input),
                                   bf16 && depthwise.backward_.writes_once())),
      target_(depthwise.kernels_,
              depthwise.as_seen_by(depthwise.backward_, depthwise.input_image(grad_input),
                                   bf16 && depthwise.backward_.writes_once())) {}

void Depthwise::Gradients::add(const Box& tile, Index most, float* sums, SlabTile now,
                               const std::function<View(const Box&)>& window_of) {
  const Depthwise& d = depthwise_;
  const Kernels& kernels = d.kernels_;
  const bool activated = !before_.is_identity();
  d.filters_.for_chunks(tile, most, [&](Box box) {
    const View input = reads_input_ ? inputs_.read(box) : View{};
    const View values = weight_ && activated ? view_like(kernels, input, box, scratch_) : input;
    if (weight_) before_.apply(box, values, input);
    const View result = input_ ? target_.open(box) : View{};
    for (; box.copy < d.geometry_.multiplier && !d.fusion_.bare; ++box.copy) {
      View window = window_of(d.backward_.window(box));
      const FilterView sum = weight_ || bias_ ? d.filters_.view(sums, box) : FilterView{};
      if (now.first) std::fill_n(sum.data, blocks(kernels, box) * sum.block, 0.0f);
      if (input_) {
        d.backward_.convolve(sweeps_, box, window, result, d.filters_.view(filters_, box),
                             box.copy ? Stencil::Start::kTarget : Stencil::Start::kZero);
        window.far = false;
      }
      if (weight_) d.backward_.correlate(sweeps_, box, window, values, sum);
      sweeps_.run(kernels, box);
      if (bias_) {
        add_pixels(kernels, d.backward_.share(box), window,
                   sum.data + taps(d.geometry_) * kernels.lanes, sum.block);
      }
    }
    box.copy = 0;
    if (input_)
      before_.gate(box, result, input, d.fusion_.bare ? window_of(box) : result, now.slab);
    target_.write();
  });
}

void Depthwise::Gradients::expect(const Box& tile, bool input_too, Lookahead& lookahead) const {
  if (depthwise_.backward_.upright) return;
  if (input_too && reads_input_) inputs_.expect(tile, lookahead);
  if (input_) target_.expect(tile, lookahead);
}

Depthwise::Worker::Worker(const Depthwise& depthwise, const void* input, const Neighbour& before,
                          float* filters, bool bf16)
    : depthwise_(depthwise),
      before_(before),
      filters_(filters),
      layout_(bf16 ? bf16_matrix_view : matrix_view),
      source_(depthwise.kernels_,
              depthwise.as_seen_by(depthwise.forward_, depthwise.input_image(input), true)) {}

View Depthwise::Worker::convolve(const Box& box, const Box* next) {
  const Depthwise& d = depthwise_;
  const Geometry& g = d.geometry_;
  const auto window_of = [&](Box target) {
    target.copy = 0;
    return d.forward_.window(target);
  };
  if (d.fusion_.bare) {
    const View matrix = before_.read(source_, box, matrix_view);
    if (next) source_.expect(*next, lookahead());
    return matrix;
  }
  // The prefetches are shared with the pointwise step, in proportion to its cycles and these.
  const double cycles = taps(g) / 2.0 + 4.0 * g.height.stride * g.width.stride;
  const double share = cycles / (cycles + g.pointwise / 2.0) / length(box.channels);
  const auto start = d.fusion_.middle_bias ? Stencil::Start::kBias : Stencil::Start::kZero;
  const View matrix = layout_(d.kernels_, box, scratch_);
  d.filters_.for_chunks(box, d.chunk_channels(pixels(box)), [&](const Box& chunk) {
    const View part = matrix.past_channels(chunk.channels.begin - box.channels.begin);
    d.forward_.convolve(sweeps_, chunk, before_.read(source_, window_of(chunk)), part,
                        d.filters_.view(filters_, chunk), start);
    if (next && !d.forward_.upright)
      source_.expect(window_of(*std::exchange(next, nullptr)), lookahead());
    sweeps_.run(d.kernels_, chunk, share * length(chunk.channels));
  });
  return matrix;
}

}  // namespace fastdw::cpu
