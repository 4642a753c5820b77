// exp and its relatives. NaN stays NaN, and results below the smallest normal number may be 0.
#pragma once

#include "cpu/kernels/simd/portable.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

// exp(x) = 2^n * exp(r), with n whole and |r| <= log(2) / 2. Coefficients start at the highest
// power.
template <class T>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  static constexpr int kFractionBits = 23, kBias = 127;
  // log(2) in two parts, the first so short that its product with n is exact.
  static constexpr float kLog2High = 0x1.62e4p-1f, kLog2Low = 0x1.7f7d1cp-20f;
  // (exp(r) - 1 - r) / r^2, interpolated at the Chebyshev points.
  static constexpr float kSeries[] = {0.00139262508f, 0.00836323288f, 0.0416665542f, 0.166665767f,
                                      0.5f};
  // (2^f - 1) / f, with the least largest relative error in 2^f for |f| <= 1/2: 9e-8.
  static constexpr float kBinarySeries[] = {0.00132647234f, 0.00967151833f, 0.055507338f,
                                            0.24022242f, 0.693146978f};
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
struct ExpParts : ExpConstants<LaneOf<V>> {
  using T = LaneOf<V>;
  using Constants = ExpConstants<T>;
  static constexpr T kLog2 = 0.693147180559945309, kLog2E = 1.44269504088896341;
  // Where the power becomes exactly 0, and where exp has overflowed.
  static constexpr T kLowest = -Constants::kBias * kLog2;
  static constexpr T kHighest = (Constants::kBias + T(1.25)) * kLog2;

  V n, power;  // power = 2^(n + shift)

  JAX_DEVOPS_SIMD explicit ExpParts(V x, int shift = 0) {
    // Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    const T rounder = T(int64_t{3} << (Constants::kFractionBits - 1)) + (Constants::kBias + shift);
    const V biased = Fma(x, Splat(kLog2E), Splat(rounder));
    n = biased - rounder;
    power = BitCast<V>(BitCast<BitsOf<V>>(biased) << Constants::kFractionBits);
  }

  // exp(r) - 1
  JAX_DEVOPS_SIMD V Rest(V x) const {
    const V r = Fma(n, Splat(-Constants::kLog2Low), Fma(n, Splat(-Constants::kLog2High), x));
    V series = Splat(Constants::kSeries[0]);
#pragma GCC unroll 16
    for (unsigned i = 1; i < sizeof(Constants::kSeries) / sizeof(T); ++i) {
      series = Fma(series, r, Splat(Constants::kSeries[i]));
    }
    return Fma(series * r, r, r);
  }
};

// exp is one long chain of dependent instructions, and a CPU looks too little ahead to overlap many
// of them by itself. Hot loops take this many vectors through each step together.
constexpr int kExpChains = 4;

// In place, for x up to 88 (float) or 709 (double), as in a softmax. exp(-inf) is exactly 0. The
// error is two units in the last place, plus in float32 what one rounding of x would cause.
template <class V, int N>
JAX_DEVOPS_SIMD void ExpNoOverflow(V (&x)[N]) {
  using Parts = ExpParts<V>;
  if constexpr (std::is_same_v<LaneOf<V>, double>) {
    for (V& each : x) {
      each = Max(Splat(Parts::kLowest), each);
      const Parts parts(each);
      each = (parts.Rest(each) + 1) * parts.power;
    }
  } else {
    V fraction[N], power[N];
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) {
      const V clamped = Max(Splat(Parts::kLowest), x[i]);
      const Parts parts(clamped);
      fraction[i] = Fma(clamped, Splat(Parts::kLog2E), -parts.n);
      power[i] = parts.power;
      x[i] = Splat(Parts::kBinarySeries[0]);
    }
    constexpr int kTerms = sizeof(Parts::kBinarySeries) / sizeof(float);
#pragma GCC unroll 8
    for (int term = 1; term <= kTerms; ++term) {
      const V coefficient = Splat(term < kTerms ? Parts::kBinarySeries[term] : 1);
#pragma GCC unroll 8
      for (int i = 0; i < N; ++i) x[i] = Fma(x[i], fraction[i], coefficient);
    }
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) x[i] *= power[i];
  }
}

template <class V>
JAX_DEVOPS_SIMD V ExpNoOverflow(V x) {
  V one[] = {x};
  ExpNoOverflow(one);
  return one[0];
}

// Overflows to infinity early, at 0.7 times the largest number.
template <class V>
JAX_DEVOPS_SIMD V Exp(V x) {
  return ExpNoOverflow(Min(Splat(ExpParts<V>::kHighest), x));
}

// To about one unit in the last place.
template <class V>
JAX_DEVOPS_SIMD V Expm1(V x) {
  using T = LaneOf<V>;
  x = Min(Splat(ExpParts<V>::kHighest), Max(Splat(T(-40)), x));  // Below -40 the result is -1.
  // Works on half the result, since 2^n overflows before the result does.
  const ExpParts<V> parts(x, -1);
  const V half = Fma(parts.Rest(x), parts.power, parts.power - T(0.5));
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
