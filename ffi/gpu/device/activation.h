// The activations that kernels fuse, and their slopes. NaN stays NaN, but in relu's slope.
#pragma once

#include "gpu/device/math.h"
#include "gpu/device/pack.h"
#include "ops/activation.h"
#include "ops/normal_tail.h"

namespace jax_devops::gpu {

// Of any size, infinity too.
JAX_DEVOPS_DEVICE float Reciprocal(float x) { return FastReciprocal(x); }
JAX_DEVOPS_DEVICE double Reciprocal(double x) { return 1 / x; }

template <class T>
JAX_DEVOPS_DEVICE T Silu(T x) {
  return x * Reciprocal(1 + FastExp(-x));
}

// sum * u + term. AMD has no 64-bit literals, and the compiler would keep a whole series in scalar
// registers across the loops around it. So each such term seems to depend on the sum before it.
template <class T>
JAX_DEVOPS_DEVICE T HornerStep(T sum, T u, T term) {
#if defined(__AMDGCN__)
  if constexpr (sizeof(T) == 8) {
    u64 zero = 0;
    asm("" : "+s"(zero) : "v"(sum));
    term = __builtin_bit_cast(T, __builtin_bit_cast(u64, term) ^ zero);
  }
#endif
  return Fma(sum, u, term);
}

// P(Z <= x) for a standard normal Z, and exp(-x^2 / 2).
template <class T>
struct Normal {
  T below, bell;

  JAX_DEVOPS_DEVICE explicit Normal(T x) {
    using Tail = ops::NormalTail<T>;
    const T t = Reciprocal(Abs(x) + Tail::kCenter), u = Fma(t, -2 * Tail::kCenter, T(1));
    T series = Tail::kSeries[0];
#pragma unroll
    for (unsigned i = 1; i < sizeof(Tail::kSeries) / sizeof(T); ++i) {
      series = HornerStep(series, u, Tail::kSeries[i]);
    }
    bell = FastExp(x * T(-0.5) * x);
    const T tail = bell * t * series;
    below = x < 0 ? tail : 1 - tail;
  }
};

template <class T>
JAX_DEVOPS_DEVICE T GeluExact(T x) {
  return x * Normal<T>(x).below;
}

// The slope of x * sigmoid(u), where `rise` is x times the slope of u.
template <class T>
JAX_DEVOPS_DEVICE T GatedSlope(T u, T rise) {
  const T ratio = FastExp(-Abs(u)), larger = FastReciprocal(1 + ratio), smaller = ratio * larger;
  return Fma(rise, larger * smaller, u < 0 ? smaller : larger);
}

template <class T, int N, class Function>
JAX_DEVOPS_DEVICE Pack<T, N> OfEach(Pack<T, N> values, Function function) {
#pragma unroll
  for (T& value : values.of) value = function(value);
  return values;
}

// Takes a pack of float or double, so that all its values share one branch.
template <class T, int N>
JAX_DEVOPS_DEVICE Pack<T, N> Activate(ops::Activation activation, Pack<T, N> values) {
  switch (activation) {
    case ops::Activation::kNone:
      break;
    case ops::Activation::kRelu:
      return OfEach(values, [](T x) { return Relu(x); });
    case ops::Activation::kGelu:
      return OfEach(values, [](T x) { return Gelu(x); });
    case ops::Activation::kSilu:
      return OfEach(values, [](T x) { return Silu(x); });
    case ops::Activation::kGeluExact:
      return OfEach(values, [](T x) { return GeluExact(x); });
  }
  return values;
}

// The derivative of Activate at each value.
template <class T, int N>
JAX_DEVOPS_DEVICE Pack<T, N> ActivationSlope(ops::Activation activation, Pack<T, N> values) {
  values = OfEach(values, [](T x) { return Clamp<T>(x, -ops::kFlatBeyond, ops::kFlatBeyond); });
  switch (activation) {
    case ops::Activation::kNone:
      break;
    case ops::Activation::kRelu:
      return OfEach(values, [](T x) { return T(x > 0); });
    case ops::Activation::kGelu:
      return OfEach(values, [](T x) {
        return GatedSlope(x * Fma<T>(x * x, ops::kGeluCubic, ops::kGeluLinear),
                          x * Fma<T>(x * x, 3 * ops::kGeluCubic, ops::kGeluLinear));
      });
    case ops::Activation::kSilu:
      return OfEach(values, [](T x) { return GatedSlope(x, x); });
    case ops::Activation::kGeluExact:
      return OfEach(values, [](T x) {
        const Normal<T> normal(x);
        return Fma(x * T(ops::kNormalPeak), normal.bell, normal.below);
      });
  }
  return OfEach(values, [](T) { return T(1); });
}

}  // namespace jax_devops::gpu
