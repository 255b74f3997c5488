// The whole backward of a 16-bit separable layer in one pass, for the input in either layout.
// A block stays on one slice of input channels and walks over tiles. For each it
//   1. computes the depthwise result again, into `middle`;
//   2. on tensor cores, multiplies the output gradient by the pointwise weights, into
//      `grad_middle`, and by `middle`, into the pointwise weights' gradient in registers;
//   3. runs the depthwise backward on `grad_middle`.
// With kOverlaps the first product joins step 1, where half of the warps start with it. That keeps
// the tensor cores and the others busy together, but leaves the gradient's copies less time.
// The output gradient, `middle` and `grad_middle` are [pixel][channel] over the same box of pixels.
// Device memory sees the input, its gradient and the output's once; every slice reads the last.
// Requires: the output gradient is channels last, and a forward window holds its patch of inputs.
#pragma once

#include "matrices.cuh"
#include "patch.cuh"

namespace fastdw {

struct SeparableBackwardParams {
  Tiling tiling;
  View input, grad_output, grad_middle, grad_input;
  int zero_bytes, stage_bytes;  // The input's two stages follow the row of zeros.
  int middle_offset, weights_offset;
  int pixels;                  // Of the box.
  int first_owned, end_owned;  // The pixels of the box that cover the tile's own outputs.
};

// C gives kDepth (channels of a slice) and kOutputs (a multiple of 16). For the first product a
// warp takes kPixelTiles x kDepthTiles tiles of 16 x 16 at a time. For the second, kWarpsDown x
// kWarpsAcross warps share the outputs and the channels, and kSplits such teams share the pixels.
template <typename C>
class PointwiseBackward {
 public:
  using T = typename C::T;
  static constexpr int kPitch = C::kDepth * 2 + kLine, kGradPitch = C::kOutputs * 2 + kLine;

  static FASTDW_INLINE void to_middle(Shared grad, Shared weights, Shared result, int pixels) {
    constexpr int kDown = C::kPixelTiles, kAcross = C::kDepthTiles;
    constexpr int kColumns = C::kDepth / 16 / kAcross;
    const int lane = thread_index() % 32, warp = thread_index() / 32;
    const int column = warp % kColumns * kAcross * 32;
    weights += lane % 16 * kPitch + lane / 16 * kLine + column;
#pragma unroll 1
    for (int first = warp / kColumns * kDown * 16; first < pixels;
         first += C::kWarps / kColumns * kDown * 16) {
      const Shared rows = grad + (first + lane % 16) * kGradPitch + lane / 16 * kLine;
      float sums[kDown][kAcross][2][4] = {};
      for_each<C::kOutputs / 16>([&](int step) {
        multiply(
            sums, [&](int m) { return load_matrices(rows + m * 16 * kGradPitch + step * 32); },
            weights + step * 16 * kPitch);
      });
      const Shared to = result + (first + lane / 4) * kPitch + lane % 4 * 4 + column;
      for_each<kDown * kAcross * 4>([&](int i) {
        const int m = i / 4 / kAcross, n = i / 4 % kAcross, half = i / 2 % 2, low = i % 2;
        const float* pair = sums[m][n][half] + low * 2;
        store_bits(to + (m * 16 + low * 8) * kPitch + n * 32 + half * kLine,
                   narrow<T>({pair[0], pair[1]}));
      });
    }
  }

  FASTDW_INLINE void to_weights(Shared grad, Shared middle, int first, int end) {
    const int lane = thread_index() % 32;
    grad += (lane % 8 + lane / 16 * 8) * kGradPitch + lane / 8 % 2 * kLine + first_output() * 2;
    middle += lane % 16 * kPitch + lane / 16 * kLine + first_channel() * 2;
#pragma unroll 2
    for (first += split() * 16; first < end; first += C::kSplits * 16) {
      const Shared rows = grad + first * kGradPitch;
      multiply(
          sums_, [&](int m) { return load_matrices<4, true>(rows + m * 32); },
          middle + first * kPitch);
    }
  }

  // Leaves partial[part x kSplits][output][channels + 1] for finish_gradients.
  FASTDW_INLINE void write(float* partial, int part, int outputs, int channels, int first) const {
    const int lane = thread_index() % 32;
    partial += i64(part * C::kSplits + split()) * outputs * (channels + 1);
    for_each<kOwnDown * kOwnAcross * 8>([&](int i) {
      const int m = i / 8 / kOwnAcross, n = i / 8 % kOwnAcross;
      const int output = first_output() + m * 16 + i / 2 % 2 * 8 + lane / 4;
      const int channel = first + first_channel() + n * 16 + i / 4 % 2 * 8 + lane % 4 * 2 + i % 2;
      store_bits_if(output < outputs && channel < channels,
                    static_cast<void*>(partial + output * (channels + 1) + channel),
                    narrow<f32>({sums_[m][n][i / 4 % 2][i % 4]}));
    });
  }

 private:
  static constexpr int kOwnDown = C::kOutputs / 16 / C::kWarpsDown;
  static constexpr int kOwnAcross = C::kDepth / 16 / C::kWarpsAcross;

  static FASTDW_INLINE int first_output() {
    return thread_index() / 32 % C::kWarpsDown * kOwnDown * 16;
  }
  static FASTDW_INLINE int first_channel() {
    return thread_index() / 32 / C::kWarpsDown % C::kWarpsAcross * kOwnAcross * 16;
  }
  static FASTDW_INLINE int split() { return thread_index() / 32 / C::kWarpsDown / C::kWarpsAcross; }

  // sums += rows(m) x sixteen rows of a [row][channel] matrix.
  template <int kDown, int kAcross, typename Rows>
  static FASTDW_INLINE void multiply(float (&sums)[kDown][kAcross][2][4], Rows rows, Shared right) {
    multiply_tiles<T>(sums, rows, [&](int n) { return load_matrices<4, true>(right + n * 32); });
  }

  float sums_[kOwnDown][kOwnAcross][2][4] = {};
};

// Takes a patch's depthwise results, with zeros where there is no output: the input may hold a NaN.
template <typename T, typename Bounds, int kPitch>
struct MiddleSink {
  Bounds bounds;
  Shared first;
  int row_pitch;

  template <int kCount>
  FASTDW_INLINE void write(int row, int column, const float (&values)[kCount]) const {
    const Bits<kCount * 2> bits{{bounds.has(row, column) ? narrow<T>(values).word[0] : 0}};
    store_bits(opaque(first + row * row_pitch) + column * kPitch, bits);
  }
};

// A patch's own inputs, within the forward's window.
template <typename Source, int kTop, int kLeft>
struct Inner {
  Source window;

  template <int kCount>
  FASTDW_INLINE void read(int row, int column, float (&values)[kCount]) const {
    window.read(row + kTop, column + kLeft, values);
  }
};

// C also gives what Patch needs for the backward, ForwardRows, ForwardColumns and kOverlaps.
template <typename C>
FASTDW_INLINE void separable_backward(const SeparableBackwardParams& p, In<C> grad_output,
                                      In<C> input, In<C> depthwise_weight, In<C> pointwise_weight,
                                      Out<C> grad_input, float* depthwise_partial,
                                      float* pointwise_partial) {
  using T = typename C::T;
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  using Down = typename C::ForwardRows;
  using Across = typename C::ForwardColumns;
  using Pointwise = PointwiseBackward<C>;
  constexpr int kVec = C::kVec, kPitch = Pointwise::kPitch, kSums = Patch<C>::kTaps + 1;
  using Pixels = ChannelsLast<T, C::kDepth, kLine, kPitch>;
  using Input = Operand<typename C::SourceLayout, kVec, Down, Across>;
  using Source = typename Input::Source;
  using Middle = Operand<Pixels, kVec, OwnAxis<Down>, OwnAxis<Across>>;
  using Grad = Operand<typename C::GradLayout, 0, Rows, Columns>;
  using GradMiddle = Operand<Pixels, kVec, Rows, Columns>;
  using GradInput = Operand<typename C::OwnedLayout, kVec, OwnAxis<Rows>, OwnAxis<Columns>>;

  const Tiling& tiling = p.tiling;
  const Shared shared = shared_memory(), stages = shared + p.zero_bytes;
  const Shared middle = shared + p.middle_offset, weights = shared + p.weights_offset;
  const Shared grad = shared + p.grad_output.offset;
  const int outputs = p.grad_output.shape.channel, channels = p.input.shape.channel;
  const Point place = tiling.place();
  int part = block_index();
  const int slice = tiling.slices.split(part);
  Point tile = tiling.tile(part, slice);

  // The halo of `middle` stays zero, as do the pixels past the box. The filters borrow a stage.
  C::SourceLayout::clear(p.zero_bytes);
  fill_zeros(middle, p.weights_offset - p.middle_offset, Team{thread_index(), block_threads()});
  barrier();
  Patch<C>::fetch_filters(tiling, stages + p.stage_bytes, depthwise_weight, nullptr, tile);
  fetch_weights<C, C::kOutputs, C::kDepth>(
      pointwise_weight, outputs, channels, slice * C::kDepth,
      [&](int output, int byte) { return weights + output * kPitch + byte; });
  Input::template fetch<kRowsAtOnce>(p.input, stages, input, tile);
  Grad::template fetch<kRowsAtOnce>(p.grad_output, shared, grad_output, tile);
  wait_for_copies();
  barrier();
  Patch<C> patch;
  patch.read_filters(stages + p.stage_bytes, tile,
                     {0, least(place.channel, tiling.lanes - 1), 0, 0});

  Pointwise pointwise;
  float totals[kVec][kSums] = {};
  const float zeros[kVec] = {};
  const Shared own = middle + (elements<kVec, Rows, Columns>(place) +
                               Point{0, 0, -Rows::kOffset, -Columns::kOffset})
                                  .dot(p.grad_middle.pitch);
  // Two batches of copies are in flight: the next input, and the next output gradient.
#pragma unroll 1
  for (int index = part, stage = 0; index < tiling.tiles; stage = p.stage_bytes - stage) {
    wait_for_batches<C::kOverlaps ? 0 : 1>();
    barrier();
    index += tiling.parts;
    const Point next = tiling.tile(index, slice);
    if (index < tiling.tiles)
      Input::template fetch<kRowsAtOnce>(p.input, stages + (p.stage_bytes - stage), input, next);
    end_batch();
    const bool has_work = tiling.has_work(tile, place);
    using Bounds = typename Middle::Bounds;
    const MiddleSink<T, Bounds, kPitch> sink{Bounds(p.grad_middle, tile, place), own,
                                             p.grad_middle.pitch.row};
    const auto convolve = [&] {
      if (has_work) {
        patch.template forward<kIdentity, Down, Across>(
            Source(p.input, stages + stage, tile, place), zeros, sink);
      } else if (place.channel < tiling.lanes) {
        for_each<Down::kPatch * Across::kPatch>(
            [&](int i) { sink.write(i / Across::kPatch, i % Across::kPatch, zeros); });
      }
    };
    const auto multiply = [&] {
      Pointwise::to_middle(grad, weights, shared + p.grad_middle.offset, p.pixels);
    };
    if constexpr (C::kOverlaps) {
      // Warps four apart share a scheduler.
#pragma unroll 1
      for (int turn = 0; turn < 2; ++turn) turn == thread_index() / 128 ? multiply() : convolve();
    } else {
      convolve();
    }

    wait_for_batches<1>();
    barrier();
    if constexpr (!C::kOverlaps) multiply();
    pointwise.to_weights(grad, middle, p.first_owned, p.end_owned);

    barrier();
    if (index < tiling.tiles)
      Grad::template fetch<kRowsAtOnce>(p.grad_output, shared, grad_output, next);
    end_batch();
    if (has_work) {
      patch.backward(typename GradMiddle::Source(p.grad_middle, shared, tile, place),
                     Inner<Source, -Down::kOffset, -Across::kOffset>{
                         Source(p.input, stages + stage, tile, place)},
                     typename GradInput::Sink(p.grad_input, grad_input, tile, place), totals);
    }
    if constexpr (C::kNeedsInput) GradInput::flush(p.grad_input, grad_input, tile);
    tile = next;
  }

  pointwise.write(pointwise_partial, part, outputs, channels, slice * C::kDepth);
  // There is no bias between the steps, and so the compiler can drop its sums.
  for_each<kVec>([&](int i) { totals[i][kSums - 1] = 0.0f; });
  store_totals(tiling, totals, depthwise_partial);
}

}  // namespace fastdw
