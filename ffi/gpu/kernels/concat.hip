#include "gpu/kernels/concat.h"

#include "gpu/device/pack.h"

namespace jax_devops::gpu {

template <class W>
JAX_DEVOPS_DEVICE void Concat(const ConcatParams& p) {
  int64_t run = BlockIndex(p.grid);
  const int64_t left = p.parts[0].column + p.column_tiles.Peel(run) * p.tile_columns;
  const int64_t right = left + p.tile_columns, top = p.row_tiles.Peel(run) * p.tile_rows;
  const int64_t run_start = p.runs.At(run)[0];
  const int rows = Min<int64_t>(p.tile_rows, p.run_rows - top);
#pragma nounroll
  for (int index = 0; index < p.part_count; ++index) {
    const ConcatParams::Part part = p.parts[index];
    const int64_t begin = Max(left, part.column), end = Min(right, part.column + part.length);
    if (begin >= end) continue;
    const W* from =
        static_cast<const W*>(part.data) + run_start + top * part.stride + (begin - part.column);
    W* to = static_cast<W*>(p.out) + (run * p.run_rows + top) * p.row_length + begin;
    const u32 count = rows * int(end - begin);
#pragma nounroll
    for (u32 first = ThreadIndex(); first < count; first += kConcatThreads * kConcatWords) {
      W words[kConcatWords] = {};
      int64_t places[kConcatWords];
#pragma unroll
      for (int k = 0; k < kConcatWords; ++k) {
        u32 row = first + k * kConcatThreads;
        const u32 column = part.width.Peel(row);
        places[k] = row * p.row_length + column;
        if (first + k * kConcatThreads < count) words[k] = from[row * part.stride + column];
      }
#pragma unroll
      for (int k = 0; k < kConcatWords; ++k) {
        if (first + k * kConcatThreads < count) to[places[k]] = words[k];
      }
    }
  }
}

#define JAX_DEVOPS_KERNELS(bytes) \
  JAX_DEVOPS_KERNEL(kConcatThreads) concat_##bytes(const ConcatParams p) { Concat<Word<bytes>>(p); }
JAX_DEVOPS_FOR_EACH_SIZE(JAX_DEVOPS_KERNELS)

}  // namespace jax_devops::gpu
