#include "gpu/kernels/cross.h"

#include "gpu/launch.h"
#include "gpu/runtime/device.h"

namespace jax_devops::gpu {

void Run(const ops::Cross& op, const Stream& stream) {
  const Dtype dtype = op.dtype == Dtype::kU8 ? Dtype::kI8 : op.dtype;
  const auto& [a, b, out] = op.component_stride;
  Launch(stream, {"cross", "cross_" + Suffix(dtype)},
         {CeilDiv(op.batch.count, kCrossThreads), kCrossThreads},
         CrossParams{{}, op.a, op.b, op.out, op.batch.count, {a, b, out}, Nest(op.batch)});
}

}  // namespace jax_devops::gpu
