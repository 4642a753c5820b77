// bfloat16 dot products. A 32-bit lane holds two neighbours along the summed axis, so paired
// operands pass through the float32 blocking as they are, at half the depth.
#pragma once

#include "cpu/kernels/gemm/matrix.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {

#if defined(__AVX512F__) || defined(JAX_DEVOPS_WIDE_VECTORS)
constexpr bool kMayPair = true;
#else
constexpr bool kMayPair = false;
#endif

#if defined(__AVX512F__) && !defined(JAX_DEVOPS_WIDE_VECTORS)

// Intel's CPUs run the instruction slower than the two FMAs that it replaces.
inline bool UsesPairs(Dtype dtype) {
  return dtype == Dtype::kBF16 && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
}

// In assembly, since the intrinsic would need the extension turned on for all code around it.
JAX_DEVOPS_SIMD Floats DotPairs(Floats a, Floats b, Floats sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

#else

inline bool UsesPairs(Dtype dtype) { return kMayPair && dtype == Dtype::kBF16; }

// VDPBF16PS as Intel's manual defines it: the upper halves first, then the lower.
JAX_DEVOPS_SIMD Floats DotPairs(Floats a, Floats b, Floats sum) {
  const FloatBits x = BitCast<FloatBits>(a), y = BitCast<FloatBits>(b);
  sum = Fma(BitCast<Floats>(x & 0xffff0000), BitCast<Floats>(y & 0xffff0000), sum);
  return Fma(BitCast<Floats>(x << 16), BitCast<Floats>(y << 16), sum);
}

#endif

// For widened bfloat16 values, whose lower halves are 0.
JAX_DEVOPS_SIMD Floats Pair(Floats first, Floats second) {
  return BitCast<Floats>(BitCast<FloatBits>(first) >> 16 | BitCast<FloatBits>(second));
}

// Pairs runs 2i and 2i + 1 of whole vectors into run i, which may be done in place. An odd last run
// is paired with zeros.
inline void PairRuns(const float* from, int64_t runs, int64_t length, float* to) {
  for (int64_t run = 0; run < runs; run += 2, from += 2 * length, to += length) {
    for (int64_t i = 0; i < length; i += kLanes<float>) {
      Store(to + i, Pair(Load(from + i), run + 1 < runs ? Load(from + length + i) : Floats{}));
    }
  }
}

// The same for runs of one element. Writes whole vectors.
inline void PairNeighbours(const float* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += 2 * kLanes<float>) {
    const int64_t half = Min(count, i + kLanes<float>);
    const Floats a = Load(from + i, count - i), b = Load(from + half, count - half);
    Store(to + i / 2, Pair(Shuffle<lanes::Alternate<0>>(a, b), Shuffle<lanes::Alternate<1>>(a, b)));
  }
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
