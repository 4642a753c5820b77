// The vector types, which are the compiler's own: operators, comparisons, `mask ? a : b`, v[i] and
// arithmetic with a scalar all work on them.
#pragma once

#include "cpu/kernels/simd/scalar.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

// JAX_DEVOPS_WIDE_VECTORS gives any instruction set the vectors and tile shapes of AVX-512, which
// the compiler splits. That is slow, and tests them on a machine without AVX-512.
#if defined(__AVX512F__) || defined(JAX_DEVOPS_WIDE_VECTORS)
constexpr int kVectorBytes = 64;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16;
constexpr int kRegisters = 32;
#else
constexpr int kVectorBytes = 16;
constexpr int kRegisters = 16;
#endif

template <class T, int N>
struct PackOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
  // Unlike memcpy, an access through this type tells the compiler that only a T can change.
  typedef T Unaligned __attribute__((vector_size(N * sizeof(T)), aligned(alignof(T))));
};

// N lanes of T.
template <class T, int N>
using Pack = typename PackOf<T, N>::Type;

// One register of T's compute type: Vec<F16> is Vec<float>.
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Compute<T>);
template <class T>
using Vec = Pack<Compute<T>, kLanes<T>>;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(LaneOf<V>);

// Integer vectors of the same shape as V.
template <class V>
using IntsOf = Pack<SignedOfSize<sizeof(LaneOf<V>)>, kLanesOf<V>>;
template <class V>
using BitsOf = Pack<UnsignedOfSize<sizeof(LaneOf<V>)>, kLanesOf<V>>;

// The bits of as many 16-bit floats as Vec<float> has lanes.
using HalfBits = Pack<uint16_t, kLanes<float>>;

template <class T>
JAX_DEVOPS_SIMD Vec<T> Splat(T value) {
  return value - Vec<T>{};  // Subtracting keeps -0, so it compiles to a bare broadcast.
}

// {0, 1, 2, ...}, as integers of the size of T.
template <class T>
JAX_DEVOPS_SIMD IntsOf<Vec<T>> LaneIndex() {
  return []<int... i>(std::integer_sequence<int, i...>) {
    return IntsOf<Vec<T>>{i...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// A mask of the first `count` lanes, for a count that fits a lane.
template <class T>
JAX_DEVOPS_SIMD auto FirstLanes(int64_t count) {
  return LaneIndex<T>() < static_cast<SignedOfSize<sizeof(Compute<T>)>>(count);
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
