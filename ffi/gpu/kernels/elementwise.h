#pragma once

#include "core/dtype.h"
#include "gpu/grid.h"

namespace jax_devops::gpu {

inline constexpr int kElementwiseThreads = 256;
// Two accesses in flight per thread cover the latency of memory.
inline constexpr int kElementwisePacks = 2;
// A cast moves this many elements at a time, which is 16 bytes of float32.
inline constexpr int kCastPackSize = 4;

// The first blocks take whole packs. Later ones take what is left, an element per thread: a few at
// the end, or all if the arrays are not aligned.
struct Elements {
  Grid grid;
  const void* x;
  void* y;
  int64_t count, packs, pack_blocks;
};

struct AlphaParams : Elements {
  double alpha, inverse;
};

struct RoundParams : Elements {
  double power;
  int32_t decimals;
};

struct RoundIntegerParams : Elements {
  WideDivisor half_power;
};

struct CastParams : Elements {
  Dtype from, to;
};

}  // namespace jax_devops::gpu
