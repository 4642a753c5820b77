// The functions that a vendor's device library would supply. NaN passes through unless noted.
#pragma once

#include "gpu/device/vendor.h"

namespace jax_devops::gpu {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr double kLog2E = 1.4426950408889634;
inline constexpr double kLn2 = 0.6931471805599453;

template <class T>
JAX_DEVOPS_DEVICE T Fma(T a, T b, T c) {
  return __builtin_elementwise_fma(a, b, c);
}
template <class T>
JAX_DEVOPS_DEVICE T Abs(T x) {
  return __builtin_elementwise_abs(x);
}
// To the nearest integer, ties to even.
template <class T>
JAX_DEVOPS_DEVICE T Rint(T x) {
  return __builtin_elementwise_roundeven(x);
}
JAX_DEVOPS_DEVICE float Sqrt(float x) { return __builtin_sqrtf(x); }
JAX_DEVOPS_DEVICE double Sqrt(double x) { return __builtin_sqrt(x); }
// The larger number: a NaN is ignored.
JAX_DEVOPS_DEVICE float MaxNumber(float a, float b) { return __builtin_fmaxf(a, b); }
JAX_DEVOPS_DEVICE double MaxNumber(double a, double b) { return __builtin_fmax(a, b); }

template <class T>
JAX_DEVOPS_DEVICE T Clamp(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

// Two Newton steps from the float32 result, so for x within that type's range.
JAX_DEVOPS_DEVICE double FastReciprocal(double x) {
  double y = FastReciprocal(float(x));
  for (int step = 0; step < 2; ++step) y = Fma(Fma(-x, y, 1.), y, y);
  return y;
}

// The relative error grows to |x| ulps, which a softmax's small terms can afford.
JAX_DEVOPS_DEVICE float FastExp(float x) { return FastExp2(x * float(kLog2E)); }

// Corrects FastExp for the rounding of its product.
JAX_DEVOPS_DEVICE float Exp(float x) {
  x = Clamp(x, -128.f, 128.f);
  const float power = x * float(kLog2E);
  const float lost = Fma(x, float(kLog2E - float(kLog2E)), Fma(x, float(kLog2E), -power));
  return FastExp2(power) * Fma(lost, float(kLn2), 1.f);
}

// Taylor's series of exp(x) - 1, up to x^kDegree.
template <int kDegree, class T>
JAX_DEVOPS_DEVICE T Expm1Series(T x) {
  double factorial = 1;
#pragma unroll
  for (int n = 2; n <= kDegree; ++n) factorial *= n;
  T sum = T(1 / factorial);
#pragma unroll
  for (int n = kDegree; n > 2; --n) {
    factorial /= n;
    sum = Fma(sum, x, T(1 / factorial));
  }
  return Fma(sum * x, x, x);
}

JAX_DEVOPS_DEVICE double Exp(double x) {
  constexpr double kLn2Rest = 2.3190468138462996e-17;  // What kLn2 lacks of ln 2.
  x = Clamp(x, -750., 750.);
  const double n = Rint(x * kLog2E);
  const double rest = Fma(n, -kLn2Rest, Fma(n, -kLn2, x));
  // 2^n comes as two factors, since it may lie beyond the normal numbers.
  const int exponent = n == n ? static_cast<int>(n) : 0, half = exponent >> 1;
  const auto power = [](int e) { return __builtin_bit_cast(double, int64_t{e + 1023} << 52); };
  return (Expm1Series<13>(rest) + 1) * power(half) * power(exponent - half);
}
JAX_DEVOPS_DEVICE double FastExp(double x) { return Exp(x); }

// Beyond 0.5, the subtraction loses at most two bits.
template <class T>
JAX_DEVOPS_DEVICE T Expm1(T x) {
  return Abs(x) < T(0.5) ? Expm1Series<sizeof(T) == 4 ? 8 : 15>(x) : Exp(x) - 1;
}

JAX_DEVOPS_DEVICE float Log(float x) { return FastLog2(x) * float(kLn2); }

// For normal numbers, 0 and infinity.
JAX_DEVOPS_DEVICE double Log(double x) {
  if (!(x > 0 && x < kInfinity)) return x == 0 ? -kInfinity : x < 0 ? __builtin_nan("") : x;
  // x = 2^exponent * m with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh((m - 1) / (m + 1)).
  const auto bits = __builtin_bit_cast(int64_t, x);
  const int64_t exponent = (bits - __builtin_bit_cast(int64_t, 0.7071067811865476)) >> 52;
  const double m = __builtin_bit_cast(double, bits - (exponent << 52)), s = (m - 1) / (m + 1);
  double sum = 0;
#pragma unroll
  for (int n = 21; n > 0; n -= 2) sum = Fma(sum, s * s, 2. / n);
  return Fma<double>(static_cast<int>(exponent), kLn2, sum * s);
}

template <class T>
JAX_DEVOPS_DEVICE T Relu(T x) {
  return x <= T(0) ? T(0) : x;
}

template <class T>
JAX_DEVOPS_DEVICE T Gelu(T x) {
  constexpr double kScale = -1.5957691216057308;  // -2 sqrt(2 / pi)
  const T divisor = 1 + FastExp(x * Fma(x * x, T(kScale * 0.044715), T(kScale)));
  if constexpr (sizeof(T) == 4) {
    return x * FastReciprocal(divisor);
  } else {
    return x / divisor;
  }
}

}  // namespace jax_devops::gpu
