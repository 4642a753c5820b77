#pragma once

#include "cpu/kernels/simd/types.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

// Into L2, since L1 is full of the present tile.
JAX_DEVOPS_SIMD void PrefetchLater(const void* at) { __builtin_prefetch(at, 0, 2); }

// Whether that pays for each vector of a cached stream, which the CPU can also follow by itself.
// With vectors narrower than a cache line, it costs more than it gains.
constexpr bool kPrefetchesStreams = kVectorBytes >= 64;

JAX_DEVOPS_SIMD void PrefetchStream(const void* at) {
  if constexpr (kPrefetchesStreams) PrefetchLater(at);
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
