// Integer dot products. Those of bytes are extensions that only some CPUs of an instruction set
// have. They are in assembly, since an intrinsic needs its extension turned on for all around it.
#pragma once

#include "cpu/kernels/quantized/product.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jax_devops::cpu::JAX_DEVOPS_ISA::quantized {

// AddBytes adds to each lane the four products of its bytes. Those of `a` are signed, and those of
// `b` only if kSignedBytes. AddPairs adds two products to each 16-bit half of a lane, with `b`
// unsigned; JoinPairs then gives the sum of both halves times a factor.

#if defined(__AVX2__) && !defined(JAX_DEVOPS_WIDE_VECTORS)

constexpr bool kMayDotBytes = true, kDotsPairs = true, kSignedBytes = false;

inline bool DotsBytes() {
  return kVectorBytes == 64 ? __builtin_cpu_supports("avx512vnni")
                            : __builtin_cpu_supports("avxvnni");
}

JAX_DEVOPS_SIMD void AddBytes(Ints a, Words b, Ints& sum) {
#if defined(__AVX512F__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
#else
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(b), "x"(a));
#endif
}

JAX_DEVOPS_SIMD void AddPairs(Ints a, Words b, Ints& sum) {
  Ints pairs;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(pairs)
               : "v"(b), "v"(a));
}

JAX_DEVOPS_SIMD Ints JoinPairs(Ints pairs, int factor) {
  asm("vpmaddwd %1, %0, %0" : "+v"(pairs) : "vm"(Ints{} + factor * 0x10001));
  return pairs;
}

#elif defined(__aarch64__) && defined(__linux__) && !defined(JAX_DEVOPS_WIDE_VECTORS)

constexpr bool kMayDotBytes = true, kDotsPairs = false, kSignedBytes = true;

inline bool DotsBytes() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

JAX_DEVOPS_SIMD void AddBytes(Ints a, Words b, Ints& sum) {
#if defined(__ARM_FEATURE_DOTPROD)
  asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(b), "w"(a));
#else
  asm volatile(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(b), "w"(a));
#endif
}

#else

constexpr bool kMayDotBytes = false, kDotsPairs = false, kSignedBytes = false;

inline bool DotsBytes() { return false; }

#endif

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::quantized
