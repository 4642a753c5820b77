#include "ascend/launch.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

// scale / sqrt(var + epsilon), as [channels, 1]. It is the norm of 1/2 about a mean of -1/2, which
// CANN adds up from two equal halves. A mean of 0 would turn an infinite factor into NaN.
Array Factors(Queue& queue, const Array& scale, const Array& var, double epsilon) {
  constexpr double kUnusedMomentum = 0.1;
  const auto filled = [&](const Dims& dims, double value) {
    return Densify(queue, Number(queue, var.dtype, value).BroadcastTo(dims));
  };
  const Dims dims = {1, var.dim(0), 1};
  const Array factors = queue.Empty(var.dtype, dims);
  queue.Call(acl::kBatchNorm, filled(dims, 0.5).As(acl::Format::kNcl), scale,
             /*bias=*/filled(var.dims, 0), /*mean=*/filled(var.dims, -0.5), var,
             /*training=*/false, kUnusedMomentum, epsilon, factors.As(acl::Format::kNcl),
             /*save_mean=*/nullptr, /*save_invstd=*/nullptr);
  return factors.Reshape({var.dim(0), 1});
}

}  // namespace

// CANN's BatchNorm folds the mean into its shift, which cancels when x is near a large mean.
void Launch(const ops::BatchNorm& op, Queue& queue) {
  const Dims dims = {op.outer, op.channels, op.inner}, column = {op.channels, 1};
  for (int64_t example = 0; example < op.batch.count; ++example) {
    const auto at = op.batch.At(example);
    const auto vector = [&](int array, const void* data) {
      return Array::Dense(data, ComputeType(op.dtype), {op.channels}, at[array]);
    };
    const Array factors =
        Factors(queue, vector(op.kScale, op.scale), vector(op.kVar, op.var), op.epsilon);
    Array y = Widen(queue, Array::Dense(op.x, op.dtype, dims, at[op.kX]));
    y = Add(queue, y, vector(op.kMean, op.mean).Reshape(column), -1);
    y = Multiply(queue, y, factors);
    y = Add(queue, y, vector(op.kBias, op.bias).Reshape(column));
    Store(queue, Array::Dense(op.y, op.dtype, dims, at[op.kY]), y);
  }
}

}  // namespace jax_devops::ascend
