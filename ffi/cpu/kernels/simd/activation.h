// The activations that kernels fuse, and their slopes. NaN stays NaN, but in relu's slope.
#pragma once

#include "cpu/kernels/simd/math.h"
#include "ops/activation.h"
#include "ops/normal_tail.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

template <class V>
JAX_DEVOPS_SIMD V Silu(V x) {
  return x / (LaneOf<V>(1) + Exp(-x));
}

// P(Z <= x) for a standard normal Z, and exp(-x^2 / 2).
template <class V>
struct Normal {
  V below, bell;

  JAX_DEVOPS_SIMD explicit Normal(V x) {
    using T = LaneOf<V>;
    using Tail = ops::NormalTail<T>;
    const V t = T(1) / (Abs(x) + Tail::kCenter), u = Fma(t, Splat(-2 * Tail::kCenter), Splat(T(1)));
    V series = Splat(Tail::kSeries[0]);
#pragma GCC unroll 32
    for (unsigned i = 1; i < sizeof(Tail::kSeries) / sizeof(T); ++i) {
      series = Fma(series, u, Splat(Tail::kSeries[i]));
    }
    bell = ExpNoOverflow(x * T(-0.5) * x);
    const V tail = bell * t * series;
    below = x < T(0) ? tail : T(1) - tail;
  }
};

template <class V>
JAX_DEVOPS_SIMD V GeluExact(V x) {
  return x * Normal<V>(x).below;
}

// The slope of x * sigmoid(u), where `rise` is x times the slope of u.
template <class V>
JAX_DEVOPS_SIMD V GatedSlope(V u, V rise) {
  using T = LaneOf<V>;
  const V ratio = ExpNoOverflow(-Abs(u)), larger = T(1) / (T(1) + ratio), smaller = ratio * larger;
  return Fma(rise, larger * smaller, u < T(0) ? smaller : larger);
}

template <ops::Activation kActivation, class V>
JAX_DEVOPS_SIMD V Activate(V x) {
  using enum ops::Activation;
  if constexpr (kActivation == kRelu) return Relu(x);
  if constexpr (kActivation == kGelu) return Gelu(x);
  if constexpr (kActivation == kSilu) return Silu(x);
  if constexpr (kActivation == kGeluExact) return GeluExact(x);
  return x;
}

// The derivative of Activate at x.
template <ops::Activation kActivation, class V>
JAX_DEVOPS_SIMD V ActivationSlope(V x) {
  using enum ops::Activation;
  using T = LaneOf<V>;
  if constexpr (kActivation == kNone) return Splat(T(1));
  if constexpr (kActivation == kRelu) return x > T(0) ? Splat(T(1)) : V{};
  x = Clamp(x, Splat(T(-ops::kFlatBeyond)), Splat(T(ops::kFlatBeyond)));
  if constexpr (kActivation == kSilu) return GatedSlope(x, x);
  if constexpr (kActivation == kGelu) {
    const V linear = Splat(T(ops::kGeluLinear));
    return GatedSlope(x * Fma(x * x, Splat(T(ops::kGeluCubic)), linear),
                      x * Fma(x * x, Splat(T(3 * ops::kGeluCubic)), linear));
  }
  const Normal<V> normal(x);
  return Fma(x * T(ops::kNormalPeak), normal.bell, normal.below);
}

// Calls body.operator()<kActivation>(): write `[&]<ops::Activation kActivation>() {...}`.
template <class Body>
JAX_DEVOPS_SIMD void WithActivation(ops::Activation activation, const Body& body) {
  switch (activation) {
    using enum ops::Activation;
    case kNone:
      return body.template operator()<kNone>();
    case kRelu:
      return body.template operator()<kRelu>();
    case kGelu:
      return body.template operator()<kGelu>();
    case kSilu:
      return body.template operator()<kSilu>();
    case kGeluExact:
      return body.template operator()<kGeluExact>();
  }
}

// These two are out of line, since a copy for each register of each kernel would dwarf the kernels.
template <class V>
[[gnu::noinline]] void ActivateInPlace(ops::Activation activation, V* values, int64_t count) {
  WithActivation(activation, [&]<ops::Activation kActivation>() {
    for (int64_t i = 0; i < count; ++i) values[i] = Activate<kActivation>(values[i]);
  });
}

template <class V>
[[gnu::noinline]] void SlopesInPlace(ops::Activation activation, V* values, int64_t count) {
  WithActivation(activation, [&]<ops::Activation kActivation>() {
    for (int64_t i = 0; i < count; ++i) values[i] = ActivationSlope<kActivation>(values[i]);
  });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
