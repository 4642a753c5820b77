#pragma once

#include "gpu/nest.h"

namespace jax_devops::gpu {

inline constexpr int kBorderThreads = 256;

// A thread takes one element of the samples, or for border_sample one pack of channels. In a
// gradient, `features` is written and `samples` is read.
struct BorderParams {
  Grid grid;
  void* features;
  const void* boxes;
  void* samples;
  int32_t* argmax;
  int64_t threads, height, width, pool_size;
  WideDivisor side_width;  // The channels, or their packs, that one side samples.
  WideDivisor points, box_count;
  Nest<3> batch;
};

}  // namespace jax_devops::gpu
