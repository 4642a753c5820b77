// exp and its relatives, to about one unit in the last place. NaN stays NaN, and results below the
// smallest normal number may be 0.
#pragma once

#include "cpu/kernels/simd/portable.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

// exp(x) = 2^n * exp(r), with n whole and |r| <= log(2) / 2, and exp(r) = 1 + r + r^2 * series(r).
template <class T>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  static constexpr int kFractionBits = 23, kBias = 127;
  // log(2) in two parts, the first so short that its product with n is exact.
  static constexpr float kLog2High = 0x1.62e4p-1f, kLog2Low = 0x1.7f7d1cp-20f;
  // Interpolates at the Chebyshev points; highest power first.
  static constexpr float kSeries[] = {0.00139262508f, 0.00836323288f, 0.0416665542f, 0.166665767f,
                                      0.5f};
};

template <>
struct ExpConstants<double> {
  static constexpr int kFractionBits = 52, kBias = 1023;
  static constexpr double kLog2High = 0x1.62e42feep-1, kLog2Low = 0x1.a39ef35793c76p-33;
  // Taylor's.
  static constexpr double kSeries[] = {1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800,
                                       1. / 362880,     1. / 40320,     1. / 5040,     1. / 720,
                                       1. / 120,        1. / 24,        1. / 6,        1. / 2};
};

template <class V>
struct ExpParts {
  using T = LaneOf<V>;
  using Constants = ExpConstants<T>;
  static constexpr T kLog2 = 0.693147180559945309;
  // Where the power becomes exactly 0, and where exp has overflowed.
  static constexpr T kLowest = -Constants::kBias * kLog2;
  static constexpr T kHighest = (Constants::kBias + T(1.25)) * kLog2;

  V r, series;
  V power;  // 2^(n + shift)

  JAX_DEVOPS_SIMD explicit ExpParts(V x, int shift = 0) {
    // Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    const T rounder = T(int64_t{3} << (Constants::kFractionBits - 1)) + (Constants::kBias + shift);
    const V biased = Fma(x, Splat(1 / kLog2), Splat(rounder));
    const V n = biased - rounder;
    power = BitCast<V>(BitCast<BitsOf<V>>(biased) << Constants::kFractionBits);
    r = Fma(n, Splat(-Constants::kLog2Low), Fma(n, Splat(-Constants::kLog2High), x));
    series = Splat(Constants::kSeries[0]);
#pragma GCC unroll 16
    for (unsigned i = 1; i < sizeof(Constants::kSeries) / sizeof(T); ++i) {
      series = Fma(series, r, Splat(Constants::kSeries[i]));
    }
  }
};

// For x up to 88 (float) or 709 (double), as in a softmax. exp(-inf) is exactly 0.
template <class V>
JAX_DEVOPS_SIMD V ExpNoOverflow(V x) {
  const ExpParts<V> parts(Max(Splat(ExpParts<V>::kLowest), x));
  const V one = Splat(LaneOf<V>(1));
  return Fma(Fma(parts.series, parts.r, one), parts.r, one) * parts.power;
}

// Overflows to infinity early, at 0.7 times the largest number.
template <class V>
JAX_DEVOPS_SIMD V Exp(V x) {
  return ExpNoOverflow(Min(Splat(ExpParts<V>::kHighest), x));
}

template <class V>
JAX_DEVOPS_SIMD V Expm1(V x) {
  using T = LaneOf<V>;
  // Works on half the result, since 2^n overflows before the result does. Below -40 that is -1.
  const ExpParts<V> parts(Min(Splat(ExpParts<V>::kHighest), Max(Splat(T(-40)), x)), -1);
  const V small = Fma(parts.series * parts.r, parts.r, parts.r);
  const V half = Fma(small, parts.power, parts.power - T(0.5));
  return half + half;
}

// NaN stays NaN.
template <class V>
JAX_DEVOPS_SIMD V Relu(V x) {
  return Max(V{}, x);
}

// The tanh form, written as x * sigmoid(2 * u) so that nothing cancels.
template <class V>
JAX_DEVOPS_SIMD V Gelu(V x) {
  using T = LaneOf<V>;
  constexpr double kLinear = -2 * 0.797884560802865356, kCubic = kLinear * 0.044715;
  return x / (T(1) + Exp(x * Fma(x * x, Splat(T(kCubic)), Splat(T(kLinear)))));
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
