// copy, relu, leaky_relu, celu and round.
#include "gpu/device/math.h"
#include "gpu/kernels/map.h"

namespace jax_devops::gpu {

template <class T, class C = Compute<T>>
JAX_DEVOPS_DEVICE void LeakyRelu(const AlphaParams& p) {
  Map<T>(p, [alpha = C(p.alpha)](C x) { return x >= 0 ? x : alpha * x; });
}

// Good to 1e-5, far below a 16-bit result's rounding, in a third of Expm1's instructions.
JAX_DEVOPS_DEVICE float ShortExpm1(float x) {
  return Abs(x) < 0.0625f ? Expm1Series<3>(x) : FastExp(x) - 1;
}

template <class T, class C = Compute<T>>
JAX_DEVOPS_DEVICE void Celu(const AlphaParams& p) {
  Map<T>(p, [alpha = C(p.alpha), inverse = C(p.inverse)](C x) {
    const C below = alpha * (sizeof(T) == 2 ? ShortExpm1(x * inverse) : Expm1(x * inverse));
    return x > 0 ? x : below;
  });
}

template <class T, class C = Compute<T>>
JAX_DEVOPS_DEVICE void Round(const RoundParams& p) {
  const C power = p.power;
  if (p.decimals == 0) return Map<T>(p, [](C x) { return Rint(x); });
  // Both directions share one division: x * power / power, or x / power * power.
  const bool fraction = p.decimals > 0;
  Map<T>(p, [=](C x) {
    const C scaled = x * power;
    const C quotient = (fraction ? Rint(scaled) : x) / power;
    const C whole = Rint(quotient);
    const C rounded = fraction ? quotient : whole == 0 ? whole : whole * power;
    return Abs(fraction ? scaled : x) < kInfinity ? rounded : x;
  });
}

// To a multiple of a power of ten. Counting in halves of it finds the ties, and keeps 10^19 in
// range.
template <class T>
JAX_DEVOPS_DEVICE void RoundInteger(const RoundIntegerParams& p) {
  Map<T>(p, [&](T x) {
    const u64 half = p.half_power.value, size = x < 0 ? -u64(x) : u64(x);
    const u64 halves = p.half_power.Quotient(size);
    const bool up = halves % 2 && (halves * half != size || halves % 4 == 3);
    const u64 most = (u64{1} << (8 * sizeof(T) - 1)) - (x >= 0);
    const u64 rounded = Min((halves / 2 + up) * 2 * half, most);
    return x < 0 ? -rounded : rounded;
  });
}

#define JAX_DEVOPS_ELEMENTWISE JAX_DEVOPS_KERNEL(kElementwiseThreads)

JAX_DEVOPS_ELEMENTWISE copy(const Elements p) {
  Map<u8>(p, [](u8 x) { return x; });
}

#define JAX_DEVOPS_FLOAT_KERNELS(T)                                               \
  JAX_DEVOPS_ELEMENTWISE relu_##T(const Elements p) {                             \
    Map<T>(p, [](T x) { return Compute<T>(x) <= 0 ? T(0) : x; });                 \
  }                                                                               \
  JAX_DEVOPS_ELEMENTWISE leaky_relu_##T(const AlphaParams p) { LeakyRelu<T>(p); } \
  JAX_DEVOPS_ELEMENTWISE celu_##T(const AlphaParams p) { Celu<T>(p); }            \
  JAX_DEVOPS_ELEMENTWISE round_##T(const RoundParams p) { Round<T>(p); }
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_FLOAT_KERNELS)

#define JAX_DEVOPS_INTEGER_RELU(T)                    \
  JAX_DEVOPS_ELEMENTWISE relu_##T(const Elements p) { \
    Map<T>(p, [](T x) { return Relu(x); });           \
  }
JAX_DEVOPS_INTEGER_RELU(i8)
JAX_DEVOPS_INTEGER_RELU(i16)
JAX_DEVOPS_INTEGER_RELU(i32)
JAX_DEVOPS_INTEGER_RELU(i64)

JAX_DEVOPS_ELEMENTWISE round_i32(const RoundIntegerParams p) { RoundInteger<i32>(p); }
JAX_DEVOPS_ELEMENTWISE round_i64(const RoundIntegerParams p) { RoundInteger<i64>(p); }

}  // namespace jax_devops::gpu
