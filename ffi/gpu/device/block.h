// Exchanges between the threads of a block. Every thread of the block must take part.
#pragma once

#include "gpu/device/wave.h"

namespace jax_devops::gpu {

// Combines the values of threads that lie `step` apart within an aligned run of `span`, both powers
// of two. All get the result. `scratch` has a place for each thread, and may be used again only
// after a barrier.
template <class T, class Combine>
JAX_DEVOPS_DEVICE T BlockReduce(T value, Combine combine, int step, int span, T* scratch) {
#pragma nounroll
  for (int mask = step; mask < Min(span, kWaveSize); mask *= 2) {
    value = combine(value, ShuffleXor(value, mask));
  }
  const int wave_step = Max(step, kWaveSize);
  if (span <= wave_step) return value;
  scratch[ThreadIndex()] = value;
  Barrier();
  scratch += ThreadIndex() & (~(span - 1) | (step - 1));
  value = scratch[0];
#pragma nounroll
  for (int wave = wave_step; wave < span; wave += wave_step) value = combine(value, scratch[wave]);
  return value;
}

}  // namespace jax_devops::gpu
