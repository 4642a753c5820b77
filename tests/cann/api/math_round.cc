// libopapi_math.so: Round in its four forms, with the vendor's faults.
#include <algorithm>
#include <cmath>

#include "device/operator.h"

using namespace npu;

namespace {

using T = const Tensor*;

// Nothing guards against the power or the product overflowing.
template <class Real>
Real Scaled(Real x, int64_t decimals, Real (*to_even)(Real)) {
  if (decimals == 0) return to_even(x);
  const auto power = static_cast<Real>(std::pow(10.0, std::abs(decimals)));
  return decimals > 0 ? to_even(x * power) / power : to_even(x / power) * power;
}

// Built on floor, so that -0.3 gives +0.
double FloorBased(double x) {
  const double nearest = std::nearbyint(x);
  return nearest == 0 && x != 0 ? 0 : nearest;
}

// The 910 has no rounding from float32 to float32.
float ThroughInt32(float x) {
  if (std::isnan(x)) return 0;
  return static_cast<int32_t>(std::clamp<double>(std::nearbyint(x), INT32_MIN, INT32_MAX));
}

Number Int32(Number x, int64_t decimals) {
  if (decimals < -9) return 0;
  const Number power = std::pow(Number{10}, -decimals), rounded = std::nearbyint(x / power) * power;
  return std::abs(rounded) > INT32_MAX ? INT32_MIN : rounded;
}

// Truncates, and turns a quotient of 1 into 2.
Number Int64(Number x, int64_t decimals) {
  const Number power = std::pow(Number{10}, std::min<int64_t>(-decimals, 18));
  const Number quotient = std::trunc(x / power);
  return (quotient == 1 ? 2 : quotient) * power;
}

Work Round(T self, int64_t decimals, T out) {
  const Tensor x = Input(self, kFloats | AnyOf(I32, I64));
  float (*const to_even)(float) = TheMachine().chip == Chip::k910 ? ThroughInt32 : nearbyintf;
  return Map(x, Output(out, x.type, x.shape), [=, type = x.type](Number value) -> Number {
    if (type == F64) return Scaled<double>(value, decimals, FloorBased);
    if (IsAmong(type, kFloats)) return Scaled<float>(value, decimals, to_even);
    return decimals >= 0 ? value : type == I32 ? Int32(value, decimals) : Int64(value, decimals);
  });
}

}  // namespace

OPERATOR(Round, Round(x, 0, y), T x, T y)
OPERATOR(RoundDecimals, Round(x, decimals, y), T x, int64_t decimals, T y)
OPERATOR(InplaceRound, Round(x, 0, x), T x)
OPERATOR(InplaceRoundDecimals, Round(x, decimals, x), T x, int64_t decimals)
