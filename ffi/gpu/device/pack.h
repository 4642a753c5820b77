// Element types, and wide accesses to memory.
#pragma once

#include "gpu/device/vendor.h"

// X(type) for each float type. A kernel's name ends in the type's, as Suffix gives it on the host.
#define JAX_DEVOPS_FOR_EACH_FLOAT(X) X(f16) X(bf16) X(f32) X(f64)

namespace jax_devops::gpu {

// The same for the sizes of elements that are only moved.
#define JAX_DEVOPS_FOR_EACH_SIZE(X) X(1) X(2) X(4) X(8) X(16)

template <class A, class B>
inline constexpr bool kSame = __is_same(A, B);

// The type in which arithmetic on a float type is done. Casts convert, to nearest even.
template <class T>
using Compute = decltype(T() + float());

// The elements in the widest access, 16 bytes.
template <class T>
inline constexpr int kPackSize = 16 / sizeof(T);

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

// N neighbouring elements that move in one access, or in several of 16 bytes.
template <class T, int N = kPackSize<T>>
struct alignas(Min<int>(sizeof(T) * N, 16)) Pack {
  T of[N];
  JAX_DEVOPS_DEVICE T& operator[](int i) { return of[i]; }
  JAX_DEVOPS_DEVICE T operator[](int i) const { return of[i]; }
};

// Moving whole words keeps the compiler from splitting an access by element.
template <int kBytes>
struct Bits {
  using Type = Vector<uint32_t, kBytes / 4>;
};
template <>
struct Bits<2> {
  using Type = uint16_t;
};
template <>
struct Bits<1> {
  using Type = uint8_t;
};

template <int kBytes>
using Word = typename Bits<kBytes>::Type;

// `from` and `to` must be aligned like the pack.
template <int N, class T>
JAX_DEVOPS_DEVICE Pack<T, N> LoadPack(const T* from) {
  using Raw [[gnu::aligned(alignof(Pack<T, N>))]] = Word<sizeof(T) * N>;
  return __builtin_bit_cast(Pack<T, N>, *reinterpret_cast<const Raw*>(from));
}

template <int N, class T>
JAX_DEVOPS_DEVICE void StorePack(T* to, Pack<T, N> pack) {
  using Raw [[gnu::aligned(alignof(Pack<T, N>))]] = Word<sizeof(T) * N>;
  *reinterpret_cast<Raw*>(to) = __builtin_bit_cast(Raw, pack);
}

}  // namespace jax_devops::gpu
