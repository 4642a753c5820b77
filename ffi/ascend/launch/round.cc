#include <algorithm>
#include <cmath>

#include "ascend/cann/device.h"
#include "ascend/launch.h"
#include "ascend/launch/steps.h"
#include "core/error.h"

namespace jax_devops::ascend {
namespace {

void RoundInto(Queue& queue, const Array& x, int64_t decimals, const Array& y) {
  if (x.SameAs(y)) {
    if (decimals == 0) return queue.Call(acl::kInplaceRound, y);
    return queue.Call(acl::kInplaceRoundDecimals, y, decimals);
  }
  if (decimals == 0) return queue.Call(acl::kRound, x, y);
  queue.Call(acl::kRoundDecimals, x, decimals, y);
}

void RoundIntegers(Queue& queue, const Array& x, int64_t decimals, const Array& y) {
  if (decimals >= 0) return Store(queue, y, x);
  Require(x.dtype == Dtype::kI32, "CANN rounds int64 wrongly when decimals is negative");
  // CANN's int32 kernel does not saturate. In float64 every step is exact or cannot cross a tie.
  constexpr int64_t kAllRoundToZero = -10;
  const Array wide = Convert(queue, x, Dtype::kF64);
  RoundInto(queue, wide, std::max(decimals, kAllRoundToZero), wide);
  StoreSaturated(queue, y, wide);
}

Array SignedZeros(Queue& queue, const Array& x) {
  return Multiply(queue, x, Number(queue, x.dtype, 0));
}

Array WithSignOfZero(Queue& queue, const Array& rounded, const Array& x) {
  const Array nonzero = Differs(queue, rounded, Number(queue, x.dtype, 0));
  return Where(queue, nonzero, rounded, SignedZeros(queue, x));
}

// The first 910 rounds float32 by way of int32. What is too large for that is whole already.
Array RoundThroughInt32(Queue& queue, const Array& x, const ops::Round& op) {
  constexpr double kAllWhole = 0x1p23;
  const Array power = Number(queue, x.dtype, op.power);
  const Array scaled = (op.decimals < 0 ? Divide : Multiply)(queue, x, power);
  const Array small =
      Less(queue, Multiply(queue, scaled, scaled), Number(queue, x.dtype, kAllWhole * kAllWhole));
  const Array rounded = queue.Empty(x.dtype, x.dims);
  RoundInto(queue, scaled, 0, rounded);
  const Array whole = WithSignOfZero(queue, Where(queue, small, rounded, scaled), x);
  return (op.decimals < 0 ? Multiply : Divide)(queue, whole, power);
}

// Returns the result in the compute type, which may already be in y.
Array RoundFloats(Queue& queue, const Array& x, const ops::Round& op, const Array& y) {
  // CANN gives NaN once the power of ten overflows.
  if (std::isinf(op.power)) {
    return op.decimals > 0 ? x : Where(queue, IsFinite(queue, x), SignedZeros(queue, x), x);
  }
  if (x.dtype == Dtype::kF32 && IsFirstSeries()) return RoundThroughInt32(queue, x, op);
  const bool may_overflow = op.decimals > 0, loses_sign = x.dtype == Dtype::kF64;
  Array rounded = may_overflow || loses_sign ? queue.Empty(x.dtype, x.dims)
                  : x.dtype == y.dtype       ? y
                                             : x;
  RoundInto(queue, x, op.decimals, rounded);
  if (may_overflow) rounded = Where(queue, IsFinite(queue, rounded), rounded, x);
  return loses_sign ? WithSignOfZero(queue, rounded, x) : rounded;
}

}  // namespace

void Launch(const ops::Round& op, Queue& queue) {
  const Array x = Array::Dense(op.x, op.dtype, {op.count});
  const Array y = Array::Dense(op.y, op.dtype, {op.count});
  if (IsInteger(op.dtype)) return RoundIntegers(queue, x, op.decimals, y);
  Store(queue, y, RoundFloats(queue, Widen(queue, x), op, y));
}

}  // namespace jax_devops::ascend
