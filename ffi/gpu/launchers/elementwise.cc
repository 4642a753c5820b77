#include "gpu/kernels/elementwise.h"

#include "gpu/launch.h"
#include "gpu/runtime/device.h"

namespace jax_devops::gpu {

void Run(const ops::LeakyRelu& op, const Stream& stream) {
  Launch(stream, {"elementwise", "leaky_relu_" + Suffix(op.dtype)},
         {CeilDiv(op.count, kElementwiseThreads), kElementwiseThreads},
         ElementwiseParams{{}, op.x, op.y, op.count, op.alpha});
}

}  // namespace jax_devops::gpu
