#pragma once

#include "gpu/grid.h"

namespace jax_devops::gpu {

inline constexpr int kZeroThreads = 256;

// A thread clears 16 bytes, counted from the 16-byte boundary at or before `data`.
struct ZeroParams {
  Grid grid;
  void* data;
  int64_t bytes;
};

}  // namespace jax_devops::gpu
