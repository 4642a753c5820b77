#pragma once

#include "gpu/grid.h"

namespace jax_devops::gpu {

inline constexpr int kElementwiseThreads = 256;

struct ElementwiseParams {
  Grid grid;
  const void* x;
  void* y;
  int64_t count;
  double alpha;
};

}  // namespace jax_devops::gpu
