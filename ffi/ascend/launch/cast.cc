#include "ascend/launch.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

Dtype SignedLike(Dtype integer) {
  const int bytes = SizeOf(integer);
  return bytes == 1   ? Dtype::kI8
         : bytes == 2 ? Dtype::kI16
         : bytes == 4 ? Dtype::kI32
                      : Dtype::kI64;
}

// CANN is only exact for values that the result can hold, so it is never given another.
void WrapIntegers(Queue& queue, const ops::Cast& op, const Array& x) {
  const Array y = Array::Dense(op.y, SignedLike(op.to), {op.count});
  if (SizeOf(op.to) > SizeOf(op.dtype)) return queue.Call(acl::kCast, x, DataTypeOf(y.dtype), y);
  // To wrap is to keep each element's low bytes.
  Store(queue, y, {op.x, y.dtype, {op.count}, {SizeOf(op.dtype) / SizeOf(op.to)}});
}

}  // namespace

void Launch(const ops::Cast& op, Queue& queue) {
  const Array x = Array::Dense(op.x, op.dtype, {op.count});
  const Array y = Array::Dense(op.y, op.to, {op.count});
  if (IsInteger(op.to) && IsInteger(op.dtype)) return WrapIntegers(queue, op, x);
  if (IsInteger(op.to) && IsFloat(op.dtype)) return StoreSaturated(queue, y, Widen(queue, x));
  queue.Call(acl::kCast, x, DataTypeOf(op.to), y);
}

}  // namespace jax_devops::ascend
