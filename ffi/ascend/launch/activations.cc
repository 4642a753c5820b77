#include <cmath>

#include "ascend/launch.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

// Calls op(x, parameter, y) in the compute type.
template <class Operator, class Parameter>
void Apply(Queue& queue, Operator op, const Array& x, Parameter parameter, const Array& y) {
  const Array wide = Widen(queue, x), result = Destination(queue, y, wide.dtype, y.dims);
  queue.Call(op, wide, parameter, result);
  Store(queue, y, result);
}

}  // namespace

void Launch(const ops::Relu& op, Queue& queue) {
  queue.Call(acl::kRelu, Array::Dense(op.x, op.dtype, {op.count}),
             Array::Dense(op.y, op.dtype, {op.count}));
}

void Launch(const ops::LeakyRelu& op, Queue& queue) {
  const Array x = Array::Dense(op.x, op.dtype, {op.count});
  const Array y = Array::Dense(op.y, op.dtype, {op.count});
  if (op.dtype != Dtype::kF64 && std::isfinite(static_cast<float>(op.alpha))) {
    return Apply(queue, acl::kLeakyRelu, x, op.alpha, y);
  }
  // CANN rounds the slope to float32, and its max(0, x) + slope * min(0, x) needs a finite one.
  const Array wide = Widen(queue, x);
  const Array negative = Less(queue, wide, Number(queue, wide.dtype, 0));
  const Array scaled = Multiply(queue, wide, Number(queue, wide.dtype, op.alpha));
  Store(queue, y, Where(queue, negative, scaled, wide));
}

void Launch(const ops::Celu& op, Queue& queue) {
  Apply(queue, acl::kCelu, Array::Dense(op.x, op.dtype, {op.count}), op.alpha,
        Array::Dense(op.y, op.dtype, {op.count}));
}

void Launch(const ops::Softmax& op, Queue& queue) {
  const Dims dims = op.inner == 1 ? Dims{op.outer, op.length} : Dims{op.outer, op.length, op.inner};
  Apply(queue, acl::kSoftmax, Array::Dense(op.x, op.dtype, dims), /*axis=*/1,
        Array::Dense(op.y, op.dtype, dims));
}

}  // namespace jax_devops::ascend
