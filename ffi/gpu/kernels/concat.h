#pragma once

#include "gpu/nest.h"

namespace jax_devops::gpu {

inline constexpr int kConcatThreads = 256;
// The words that each thread has in flight.
inline constexpr int kConcatWords = 4;
inline constexpr int kConcatParts = 32;

// One launch copies neighbouring parts. Sizes count words: the widest access that all parts allow.
// A block fills a tile of the result, so that narrow parts meet in the cache and not in memory.
struct ConcatParams {
  struct Part {
    const void* data;
    int64_t stride;  // Between the rows of a run.
    int64_t column, length;
    Divisor width;  // `length`, or `tile_columns` if that is less.
  };
  Grid grid;
  void* out;
  int64_t run_rows, row_length;
  WideDivisor column_tiles, row_tiles;
  int32_t tile_rows, tile_columns;  // A tile of several rows spans all the parts.
  int32_t part_count;
  Nest<1> runs;  // Where each run of evenly spaced rows starts. Several parts have one run.
  Part parts[kConcatParts];
};

}  // namespace jax_devops::gpu
