// The microkernels of one instruction set. They know pointers and steps, not tensors or threads.
//
// All arithmetic is fp32 on *blocks*: vectors of `lanes` consecutive channels of one pixel. Steps
// count elements, or in an operand marked `bf16` pairs of them. This header is included by every
// build, so it must define no function: the linker could keep the copy with the widest
// instructions.
#pragma once

#include "geometry.h"

namespace fastdw::cpu {

constexpr int kMaxStripTaps = 7;
constexpr int kMaxStripLength = 14;
constexpr int kShortStrip = 8;  // Fits every build at any number of taps.
constexpr int kMaxPanelBlocks = 4;
constexpr int kLineBytes = 64;
constexpr int kLineFloats = kLineBytes / sizeof(float);
constexpr int kPrefetchLines = 4;  // At a time.
constexpr int kPrefetchBytes = kPrefetchLines * kLineBytes;
constexpr int kStreamAheadFloats = 4 * kLineFloats;  // In each of many rows read side by side.

// CODES in activations.py.
enum class Activation { kIdentity, kRelu, kRelu6, kSilu, kHardswish, kGelu };
constexpr int kActivations = 6;

struct Range {
  Index begin, end;
};

// A run of pixels in a tensor of any dtype and layout, and its fp32 blocks.
struct Transfer {
  void* tensor;
  Index tensor_pixel, tensor_channel;
  float* staged;
  Index staged_pixel, staged_block;
  Index pixels, channels;
};

// `count` runs of memory, `step` bytes apart.
struct Runs {
  const char* data;
  Index bytes, step, count;
  // If not zero, each run stands for kPrefetchLines of them, this many bytes apart.
  Index apart = 0;
};

// Progress through a list of runs. A kernel fetches `rate` bytes for each strip or tile.
struct Prefetch {
  Runs *run, *end;
  Index done, credit, rate;
};

// The filter rows that link one target row to source rows inside the image.
struct RowTaps {
  Index source, tap, count;
};

// One operand of a sweep. `step` moves to the next column of a strip, or to the next tap.
struct Operand {
  float* data;
  Index row, step, block;
};

// Which source i a strip's target j reads through tap t. The last three are for three taps only.
enum class Spacing {
  kUnit,     // i = j + t
  kStrided,  // i = 2j + t
  kEven,     // 2i = j + t
  kOdd,      // 2i + 1 = j + t
};
constexpr int kSpacings = 4;
constexpr int kStridedStrip = 8;
constexpr int kSpreadStrip = 12;  // For kEven and kOdd, whose lengths are even, or one.

// What a sweep fetches ahead. At a stride of two, the source goes by `Twice` as fast as the blocks,
// or else the row `Before` the one that is fetched is new as well.
enum Fetch { kFetchTarget = 1, kFetchSource = 2, kFetchTwice = 4, kFetchBefore = 8 };

// Links target columns to source columns, in strips of a few.
struct Sweep {
  Operand source, target, filter;
  const RowTaps* rows;
  Index next_source_row, next_filter_row;  // From one of a row's taps to the next.
  Index strips;
  Range inside;       // The source columns that exist. The others are skipped, not read as zero.
  const float* bias;  // Null for zero. Blocks are `filter.block` apart.
  bool accumulate;    // Start from the target's values, and not from the bias.
  int fetches;        // Of `Fetch`.
  Index source_ahead, target_ahead;  // How far.
  bool bf16_target;                  // Requires a bf16 source.
};

// A column of vectors in a plane. Offsets count from the start of the plane, filter or masks.
struct Strip {
  Index source, target, tap, masks;
  Index lines;      // Filter columns. Each has a mask of the lanes that count.
  unsigned inside;  // Bit i says whether source row i exists.
};

// Runs the same strips on some planes. An operand's `row` moves to the next filter column, and its
// `block` to the next plane. A filter has one float a tap, or for sums one vector.
struct Scan {
  Index planes;
  const float* bias;  // Null for zero.
  const std::uint32_t* masks;
  Operand source = {}, target = {}, filter = {};
  const Strip *strips = nullptr, *strips_end = nullptr;
  bool accumulate = false;
};

// What to fetch while at the first element of a source and of a target. Both addresses move on by
// `size` bytes for each element.
struct Ahead {
  const char *source, *target;
  Index size;
};

// A 3x3 filter with a padding of one, on the same targets of some planes. A plane's filter is nine
// floats, or for sums nine vectors. Its source and target may both be 16-bit.
struct Stream {
  const float* source;
  float* target;
  Index source_plane, target_plane, planes;
  float* filter;
  const float* bias;    // Null for zero.
  Index height, width;  // Of the layer's input.
  Range targets;
  Ahead ahead;
};

// out = left x right + bias, or out += left x right, for one panel of blocks.
struct Product {
  const float* left;
  Index left_row, left_depth;
  float* out;
  Index out_row, out_block;
  Index rows, depth;
  bool accumulate;
  bool bf16 = false;      // Of both factors, whose pairs are terms of the same sum.
  bool bf16_out = false;  // Requires `bf16`, and no `accumulate`.
  const float* bias = nullptr;
  Index tail = 0;                // If not zero, `out` has only this many lanes of its last block.
  const float* right = nullptr;  // The panel's blocks are adjacent.
  Index right_depth = 0;
};

// An elementwise step on `rows` x `count` vectors. The target may be either of the others.
struct Map {
  Operand target, source, other;
  Index rows, count;
};

// out = left x right, or out += left x right, in each lane of each of `blocks` matrices of blocks.
struct Lanewise {
  Operand out, left, right;
  Index rows, columns, depth, blocks;
  bool accumulate;
};

// Winograd's maps. The first three lead from pixels or taps to points, and the others back.
enum class Transform { kInput, kFilter, kOutputGradient, kOutput, kFilterGradient };
constexpr int kTransforms = 5;
constexpr int kPatchLengths[kTransforms] = {4, 3, 2, 2, 3};

// A row of patches, `next` apart. The `row` of `points` leads to the next point, its `step` to the
// next patch, and its blocks are adjacent.
struct Patches {
  Operand pixels;
  Index next;
  Operand points;
  Index count, blocks;
  Range rows, columns;  // That exist, counted from the corner of the first patch.
};

using MapKernel = void (*)(const Map&);
using SweepKernel = void (*)(const Sweep&, Range rows, Range blocks, Prefetch&);
using TransferKernels = void (*[3])(const Transfer&);  // By Dtype.
// By any Spacing, then by taps along the strip and by its length, each less one.
using SweepKernels = SweepKernel[kSpacings][kMaxStripTaps][kMaxStripLength];
using ScanKernels = void (*[kMaxStripTaps][kMaxStripLength])(const Scan&, Prefetch&);

struct StreamKernels {
  void (*convolve[2])(const Stream&);  // By whether the pass is the backward.
  void (*correlate)(const Stream&);
};

// A first index of [2] says whether the operands are bf16, or for a sweep its source. Such kernels
// exist only with `has_bf16`.
struct Kernels {
  Index lanes;
  bool has_bf16;
  Index strip_length[kMaxStripTaps];  // The longest strip that fits the registers, by taps - 1.
  Index panel_blocks;                 // The panel width at which `multiply` is fastest.

  TransferKernels stage;  // Lanes past the last channel get any value.
  TransferKernels unstage;
  TransferKernels stage_pairs;  // With `has_bf16`. It requires adjacent channels.
  SweepKernels convolve[2];     // target = source * filter
  SweepKernels correlate[2];    // filter += source * target
  ScanKernels convolve_planes, correlate_planes;
  StreamKernels streams[3][2];  // By Dtype, and by the stride less one. Some builds have none.
  void (*transform[kTransforms][3])(const Patches&);                // For 1x3, 3x1 and 3x3 taps.
  void (*multiply[2][kMaxPanelBlocks])(const Product&, Prefetch&);  // By blocks less one.
  void (*multiply_lanes)(const Lanewise&);
  void (*compose_3x3)(const float* W, const float* D, float* weight, Index channels);
  void (*decompose_3x3)(const float* grad, const float* W, const float* D, float* grad_W,
                        float* grad_D, Index channels);
  MapKernel activate[2][kActivations];   // target = activation(source + other), or with no other
  MapKernel pass_back[2][kActivations];  // target = other x the activation's slope at source

  // Adds `count` blocks, `step` apart, to the block at `total`.
  void (*add_up[2])(float* total, const float* terms, Index step, Index count);
  // Adds the lanes of each of `count` vectors to one total, and zeroes the vectors. It requires
  // zeros after them, up to a multiple of `lanes` vectors.
  void (*add_lanes)(float* totals, float* sums, Index count);
  // Runs independent multiply-adds on registers, and returns how many.
  Index (*spin[2])(Index rounds);
};

}  // namespace fastdw::cpu
