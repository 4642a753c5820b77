#include "gpu/kernels/zero.h"

#include "gpu/runtime/device.h"

namespace jax_devops::gpu {

void Zero(const Stream& stream, void* data, int64_t bytes) {
  if (bytes == 0) return;
  const int64_t skew = reinterpret_cast<uintptr_t>(data) % 16;
  Launch(stream, {"zero", "zero"}, {CeilDiv(skew + bytes, 16 * kZeroThreads), kZeroThreads},
         ZeroParams{{}, data, bytes});
}

}  // namespace jax_devops::gpu
