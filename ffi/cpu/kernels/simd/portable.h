// The meaning of each operation in native.h, and its code wherever that file has none.
#pragma once

#include "cpu/kernels/simd/native.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

// a * b + c, fused where the CPU can. Kernels are compiled with -ffp-contract=off, so nothing else
// is ever fused.
template <class V>
JAX_DEVOPS_SIMD V Fma(V a, V b, V c) {
  return a * b + c;
}

template <class V>
JAX_DEVOPS_SIMD BitsOf<V> SignBits(V x) {
  return BitCast<BitsOf<V>>(x) & BitCast<BitsOf<V>>(-V{});
}

template <class V>
JAX_DEVOPS_SIMD V Abs(V x) {
  return BitCast<V>(BitCast<BitsOf<V>>(x) ^ SignBits(x));
}

// The nearest whole number, ties to even, with the sign of x.
template <class V>
JAX_DEVOPS_SIMD V Rint(V x) {
  constexpr LaneOf<V> kWhole = sizeof(LaneOf<V>) == 4 ? 0x1p23 : 0x1p52;  // No fraction from here.
  const V rounded = (Abs(x) + kWhole) - kWhole;
  return Abs(x) < kWhole ? BitCast<V>(BitCast<BitsOf<V>>(rounded) | SignBits(x)) : x;
}

template <class V>
JAX_DEVOPS_SIMD FloatBits Extend(V x) {
  return __builtin_convertvector(x, FloatBits);
}

// For lanes below 2^16.
template <class V>
JAX_DEVOPS_SIMD HalfBits Shorten(V x) {
  return __builtin_convertvector(x, HalfBits);
}

// Neither conversion meets a subnormal float32, which XLA's threads would flush.
template <class V>
JAX_DEVOPS_SIMD Floats FromF16(V half) {
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const FloatBits bits = Extend(half), size = bits & 0x7fff;
  const FloatBits normal = (size << 13) + kRebias;
  const Floats small = __builtin_convertvector(BitCast<IntsOf<Floats>>(size), Floats) * 0x1p-24f;
  const FloatBits wide = size >= 0x7c00 ? normal + kRebias : normal;
  return BitCast<Floats>((size < 0x400 ? BitCast<FloatBits>(small) : wide) | (bits ^ size) << 16);
}

template <class V>
JAX_DEVOPS_SIMD HalfBits ToF16(V x) {
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const V size = Min(Splat(0x1p16f), Abs(x));  // Rounds to infinity from there on.
  const FloatBits bits = BitCast<FloatBits>(size);
  const FloatBits normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  // Floats near 0.5 are as far apart as subnormal halves, so the addition rounds.
  const FloatBits small = BitCast<FloatBits>(size + 0.5f) - BitCast<uint32_t>(0.5f);
  const FloatBits half = size < 0x1p-14f ? small : normal;
  return Shorten((x == x ? half : Splat(0x7e00u)) | SignBits(x) >> 16);
}

// Copies fewer than 2 * kPiece bytes with no call, which would spill every vector register.
template <int kPiece, int kSmallest>
JAX_DEVOPS_SIMD void CopyFewBytes(void* to, const void* from, int64_t bytes) {
  if (bytes >= kPiece) {
    const int64_t last = bytes - kPiece;
    __builtin_memcpy(to, from, kPiece);
    if constexpr (kPiece > kSmallest) {
      __builtin_memcpy(static_cast<char*>(to) + last, static_cast<const char*>(from) + last,
                       kPiece);
    }
  } else if constexpr (kPiece > kSmallest) {
    CopyFewBytes<kPiece / 2, kSmallest>(to, from, bytes);
  }
}

// These three move the first `count` lanes, fewer than all, and touch no other memory.
template <class T>
JAX_DEVOPS_SIMD Vec<T> LoadLanes(const T* from, int64_t count) {
  Vec<T> x{};
  CopyFewBytes<sizeof(x) / 2, sizeof(T)>(&x, from, count * sizeof(T));
  return x;
}

template <class T>
JAX_DEVOPS_SIMD HalfBits LoadHalves(const T* from, int64_t count) {
  HalfBits x{};
  CopyFewBytes<sizeof(x) / 2, sizeof(T)>(&x, from, count * sizeof(T));
  return x;
}

template <class T, class V>
JAX_DEVOPS_SIMD void StoreLanes(T* to, V x, int64_t count) {
  CopyFewBytes<sizeof(x) / 2, sizeof(T)>(to, &x, count * sizeof(T));
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
