// What the norms' kernels and their launcher share.
#pragma once

#include "gpu/nest.h"
#include "ops/activation.h"

namespace jax_devops::gpu {

// Some neighbouring bits of a thread's index, which give its place along one axis of the block.
struct ThreadAxis {
  int32_t bits, shift;
};

struct NormArrays {
  const void* x;
  const void* scale;
  const void* bias;
  const void* dy;
  void* out;
  // Shares of dbias and dscale, or null: [example, share, channels].
  void* sums[2];
  double epsilon;
  Nest<5> batch;
};

inline constexpr int kMaxNormLineThreads = 512;

// How many items of a line a thread holds at once. An item is a pack or one element.
JAX_DEVOPS_INLINE int NormLineItems(int item_size, bool gradient) {
  return item_size == 1 ? 8 : (gradient ? 16 : 32) / item_size;
}

// layer_norm and rms_norm. An example is [outer, length, inner], and a line runs along the middle.
// A tile is as many lines as a block takes at once, and block i of an example takes the tiles i,
// i + shares and so on.
struct NormLineParams {
  Grid grid;
  NormArrays arrays;
  int64_t length, lines;
  WideDivisor inner, shares;
  ThreadAxis along, across;
  bool centered;
};

inline constexpr int kNormGroupThreads = 256;
// The elements of a pack: few enough that each can have coefficients of its own in registers.
inline constexpr int kNormGroupPack = 4;

// How many packs, or else single elements, a thread loads at once.
inline constexpr int kNormGroupItems = 4;

// Images too few to fill the GPU are cut into segments, and each pass then takes a launch.
enum class NormPass : int32_t { kAll, kMeasure, kSum, kWrite };
// The numbers that a segment leaves in the workspace for each group.
inline constexpr int kNormRecordSize = 6;

// group_norm. A block takes a span of whole groups and a segment of the positions, in the images i,
// i + runs and so on. A span is either one group, or no wider than the block.
struct NormGroupParams {
  Grid grid;
  NormArrays arrays;
  void* records;  // [example, image, segment, group]
  int64_t images, channels, positions, groups, set_size;
  int64_t span, span_groups, segment_length;
  WideDivisor spans, segments, runs;
  Divisor group;  // The channels of a group, or of the block's width if that is less.
  ThreadAxis along, across;
  bool channels_last;
  ops::Activation activation;
  NormPass pass;
};

// Adds up the shares: kNormSumColumns channels to a block.
inline constexpr int kNormSumThreads = 512, kNormSumColumns = 16;

struct NormSumParams {
  Grid grid;
  const void* sums[2];
  void* results[2];
  int64_t shares, channels;
  WideDivisor column_tiles;
};

}  // namespace jax_devops::gpu
