// Element types and small helpers. Kernels use these in place of std::min and its kin: an
// out-of-line copy of a std:: function has one name in all instruction sets, and the linker keeps
// whichever it meets first.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "core/dtype.h"

#define JAX_DEVOPS_SIMD [[gnu::always_inline]] inline
// The same for a lambda, after its parameters.
#define JAX_DEVOPS_INLINED __attribute__((always_inline))

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

struct F16 {
  uint16_t bits;
};
struct BF16 {
  uint16_t bits;
};

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, F16> || std::is_same_v<T, BF16>;

// The type in which arithmetic on T is done.
template <class T>
using Compute = std::conditional_t<kIsHalf<T>, float, T>;

template <class T>
constexpr T kInfinity = __builtin_inff();

template <int kBytes>
using SignedOfSize = std::conditional_t<
    kBytes == 1, int8_t,
    std::conditional_t<kBytes == 2, int16_t, std::conditional_t<kBytes == 4, int32_t, int64_t>>>;
template <int kBytes>
using UnsignedOfSize = std::make_unsigned_t<SignedOfSize<kBytes>>;

template <class To, class From>
JAX_DEVOPS_SIMD constexpr To BitCast(From value) {
  return __builtin_bit_cast(To, value);
}

// For scalars and vectors. If either is NaN, the result is `b`.
template <class T>
JAX_DEVOPS_SIMD constexpr T Min(T a, std::type_identity_t<T> b) {
  return a < b ? a : b;
}
template <class T>
JAX_DEVOPS_SIMD constexpr T Max(T a, std::type_identity_t<T> b) {
  return a > b ? a : b;
}
// NaN stays NaN.
template <class T>
JAX_DEVOPS_SIMD constexpr T Clamp(T x, std::type_identity_t<T> low, std::type_identity_t<T> high) {
  return Min(high, Max(low, x));
}

// For a >= 0 and b > 0.
JAX_DEVOPS_SIMD constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAX_DEVOPS_SIMD constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// Calls body.operator()<T>() with the element type of a float dtype: write `[&]<class T>() {...}`.
template <class Body>
JAX_DEVOPS_SIMD void WithFloatType(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kF16:
      return body.template operator()<F16>();
    case Dtype::kBF16:
      return body.template operator()<BF16>();
    case Dtype::kF64:
      return body.template operator()<double>();
    default:
      return body.template operator()<float>();
  }
}

// The same with the compute type, which halves the code of a kernel that converts as it copies.
template <class Body>
JAX_DEVOPS_SIMD void WithComputeType(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kF64) return body.template operator()<double>();
  body.template operator()<float>();
}

// The same with the unsigned integer of 1, 2, 4 or 8 bytes.
template <class Body>
JAX_DEVOPS_SIMD void WithUnsignedType(int bytes, const Body& body) {
  if (bytes == 1) return body.template operator()<uint8_t>();
  if (bytes == 2) return body.template operator()<uint16_t>();
  if (bytes == 4) return body.template operator()<uint32_t>();
  body.template operator()<uint64_t>();
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
