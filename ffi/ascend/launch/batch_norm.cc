#include "ascend/launch.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {

void Launch(const ops::BatchNorm& op, Queue& queue) {
  constexpr double kUnusedMomentum = 0.1;
  const Dims dims = {op.outer, op.channels, op.inner};
  for (int64_t example = 0; example < op.batch.count; ++example) {
    const auto at = op.batch.At(example);
    const auto vector = [&](int array, const void* data) {
      return Array::Dense(data, ComputeType(op.dtype), {op.channels}, at[array]);
    };
    const Array x = Widen(queue, Array::Dense(op.x, op.dtype, dims, at[op.kX]));
    const Array y = Array::Dense(op.y, op.dtype, dims, at[op.kY]);
    const Array result = Destination(queue, y, x.dtype, dims);
    queue.Call(acl::kBatchNorm, x.As(acl::Format::kNcl), vector(op.kScale, op.scale),
               vector(op.kBias, op.bias), vector(op.kMean, op.mean), vector(op.kVar, op.var),
               /*training=*/false, kUnusedMomentum, op.epsilon, result.As(acl::Format::kNcl),
               /*save_mean=*/nullptr, /*save_invstd=*/nullptr);
    Store(queue, y, result);
  }
}

}  // namespace jax_devops::ascend
