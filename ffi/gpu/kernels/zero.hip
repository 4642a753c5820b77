#include "gpu/kernels/zero.h"

#include "gpu/device/pack.h"

namespace jax_devops::gpu {

JAX_DEVOPS_KERNEL(kZeroThreads) zero(const ZeroParams p) {
  auto* data = static_cast<uint8_t*>(p.data);
  const int64_t skew = reinterpret_cast<uintptr_t>(data) % 16;
  const int64_t first = (BlockIndex(p.grid) * kZeroThreads + ThreadIndex()) * 16 - skew;
  if (first >= 0 && first + 16 <= p.bytes) return StorePack(data + first, Pack<uint8_t>{});
#pragma nounroll
  for (int64_t i = Max<int64_t>(first, 0); i < Min(first + 16, p.bytes); ++i) {
    data[i] = 0;
  }
}

}  // namespace jax_devops::gpu
