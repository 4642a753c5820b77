// Loads and stores at any alignment. 16-bit floats widen on the way in, and round to nearest even
// on the way out.
#pragma once

#include "cpu/kernels/simd/portable.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

template <int N, class T>
JAX_DEVOPS_SIMD Pack<T, N> LoadPack(const T* from) {
  return *reinterpret_cast<const typename PackOf<T, N>::Unaligned*>(from);
}

template <class T, class V>
JAX_DEVOPS_SIMD void StorePack(T* to, V x) {
  *reinterpret_cast<typename PackOf<T, kLanesOf<V>>::Unaligned*>(to) = x;
}

template <class Half>
JAX_DEVOPS_SIMD Floats FromHalves(HalfBits x) {
  if constexpr (std::is_same_v<Half, F16>) return FromF16(x);
  return BitCast<Floats>(Extend(x) << 16);
}

template <class Half>
JAX_DEVOPS_SIMD HalfBits ToHalves(Floats x) {
  if constexpr (std::is_same_v<Half, F16>) return ToF16(x);
  const FloatBits bits = BitCast<FloatBits>(x);
  return Shorten((x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16);
}

template <class T>
JAX_DEVOPS_SIMD Vec<T> Load(const T* from) {
  if constexpr (kIsHalf<T>) {
    return FromHalves<T>(LoadPack<kLanes<T>>(reinterpret_cast<const uint16_t*>(from)));
  } else {
    return LoadPack<kLanes<T>>(from);
  }
}

template <class T>
JAX_DEVOPS_SIMD void Store(T* to, Vec<T> x) {
  if constexpr (kIsHalf<T>) {
    StorePack(reinterpret_cast<uint16_t*>(to), ToHalves<T>(x));
  } else {
    StorePack(to, x);
  }
}

// The first `count` >= 0 lanes, or all if there are fewer. The others read as 0, and their memory
// is not touched.
template <class T>
JAX_DEVOPS_SIMD Vec<T> Load(const T* from, int64_t count) {
  if (count >= kLanes<T>) [[likely]] {
    return Load(from);
  }
  if constexpr (kIsHalf<T>) {
    return FromHalves<T>(LoadHalves(reinterpret_cast<const uint16_t*>(from), count));
  } else {
    return LoadLanes(from, count);
  }
}

template <class T>
JAX_DEVOPS_SIMD void Store(T* to, Vec<T> x, int64_t count) {
  if (count >= kLanes<T>) [[likely]] {
    return Store(to, x);
  }
  if constexpr (kIsHalf<T>) {
    StoreLanes(reinterpret_cast<uint16_t*>(to), ToHalves<T>(x), count);
  } else {
    StoreLanes(to, x, count);
  }
}

// One element to its compute type, and back.
template <class T>
JAX_DEVOPS_SIMD Compute<T> Widen(T x) {
  if constexpr (std::is_same_v<T, BF16>) {
    return BitCast<float>(uint32_t{x.bits} << 16);
  } else if constexpr (kIsHalf<T>) {
    return FromHalves<T>(HalfBits{x.bits})[0];
  } else {
    return x;
  }
}

template <class T>
JAX_DEVOPS_SIMD T Narrow(Compute<T> x) {
  if constexpr (kIsHalf<T>) {
    return {ToHalves<T>(Splat(x))[0]};
  } else {
    return x;
  }
}

// Copies between types that share a compute type.
template <class To, class From>
inline void Convert(To* to, const From* from, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<To> <= count; i += kLanes<To>) Store(to + i, Load(from + i));
  if (i < count) Store(to + i, Load(from + i, count - i), count - i);
}

template <class T>
inline void Fill(T* to, Compute<T> value, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) Store(to + i, Splat(value));
  if (i < count) Store(to + i, Splat(value), count - i);
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
