#pragma once

#include "gpu/nest.h"

namespace jax_devops::gpu {

inline constexpr int kCrossThreads = 256;

struct CrossParams {
  Grid grid;
  const void* a;
  const void* b;
  void* out;
  int64_t count;
  int64_t component_stride[3];
  Nest<3> batch;
};

}  // namespace jax_devops::gpu
