// softmax and its gradient both sum over a line of elements and then scale each. A line is a row,
// or a column if the axis is not the last.
#pragma once

#include "gpu/grid.h"

namespace jax_devops::gpu {

struct SoftmaxArrays {
  const void* inputs[2];  // x, or y and dy.
  void* out;
};

// How many items of each input a thread holds at once. More would not fit the 64 registers that
// each of a block's 1024 threads has.
JAX_DEVOPS_INLINE int HeldItems(int element_bytes, int item_size, int inputs) {
  const int elements = (element_bytes == 8 ? 4 : 16) * (item_size > 1 ? 2 : 1);
  return elements / item_size / inputs;
}

inline constexpr int kMaxLineThreads = 1024;

// Lines too few to fill the GPU are cut into segments, and take two launches.
enum class LinePass : int32_t { kWhole, kSumSegments, kScaleSegments };

// A group of threads takes one segment of 2^column_bits neighbouring lines, with 2^lane_bits
// threads along each. A block holds one group or several.
struct LineParams {
  Grid grid;
  SoftmaxArrays arrays;
  int64_t length, inner, groups;
  WideDivisor segments, column_tiles;
  int64_t segment_length;
  void* segment_sums;
  int32_t threads, column_bits, lane_bits;
  int32_t kept;  // How many of a thread's items wait in shared memory.
  LinePass pass;
};

inline constexpr int kSlabThreads = 256;
// The elements of each input that a block stages.
JAX_DEVOPS_INLINE int SlabTile(int element_bytes) { return element_bytes == 8 ? 2048 : 4096; }

// For short lines: a block stages whole [length, inner] slabs in shared memory.
struct SlabParams {
  Grid grid;
  SoftmaxArrays arrays;
  int64_t count;
  int32_t tile, length, lane_bits;
  Divisor inner, by_length;
};

}  // namespace jax_devops::gpu
