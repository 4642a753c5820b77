// Every intrinsic in the project: what vector extensions cannot say, or compile badly. These
// overloads take precedence over the portable templates of the same names in portable.h.
#pragma once

#include "cpu/kernels/simd/types.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

using Floats = Vec<float>;
using Doubles = Vec<double>;
using FloatBits = BitsOf<Floats>;

// clang-format off
#if defined(JAX_DEVOPS_WIDE_VECTORS)

#elif defined(__AVX512F__)

// The maskz forms with a full mask are the plain instructions, less a false warning in GCC 12.
constexpr __mmask16 kAll = 0xffff;
JAX_DEVOPS_SIMD __mmask16 LowBits(int64_t count) { return (1u << count) - 1; }

JAX_DEVOPS_SIMD Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
JAX_DEVOPS_SIMD Doubles Fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
JAX_DEVOPS_SIMD Floats Max(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }
JAX_DEVOPS_SIMD Floats Min(Floats a, Floats b) { return _mm512_maskz_min_ps(kAll, a, b); }
JAX_DEVOPS_SIMD Floats Rint(Floats x) { return _mm512_maskz_roundscale_ps(kAll, x, _MM_FROUND_NO_EXC); }
JAX_DEVOPS_SIMD Floats FromF16(HalfBits x) { return _mm512_maskz_cvtph_ps(kAll, __m256i(x)); }
JAX_DEVOPS_SIMD HalfBits ToF16(Floats x) { return HalfBits(_mm512_maskz_cvtps_ph(kAll, x, 0)); }
JAX_DEVOPS_SIMD FloatBits Extend(HalfBits x) { return FloatBits(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(x))); }
JAX_DEVOPS_SIMD HalfBits Shorten(FloatBits x) { return HalfBits(_mm512_maskz_cvtepi32_epi16(kAll, __m512i(x))); }
JAX_DEVOPS_SIMD Floats LoadLanes(const float* p, int64_t n) { return _mm512_maskz_loadu_ps(LowBits(n), p); }
JAX_DEVOPS_SIMD Doubles LoadLanes(const double* p, int64_t n) { return _mm512_maskz_loadu_pd(LowBits(n), p); }
JAX_DEVOPS_SIMD HalfBits LoadHalves(const uint16_t* p, int64_t n) { return HalfBits(_mm256_maskz_loadu_epi16(LowBits(n), p)); }
JAX_DEVOPS_SIMD void StoreLanes(float* p, Floats x, int64_t n) { _mm512_mask_storeu_ps(p, LowBits(n), x); }
JAX_DEVOPS_SIMD void StoreLanes(double* p, Doubles x, int64_t n) { _mm512_mask_storeu_pd(p, LowBits(n), x); }
JAX_DEVOPS_SIMD void StoreLanes(uint16_t* p, HalfBits x, int64_t n) { _mm256_mask_storeu_epi16(p, LowBits(n), __m256i(x)); }

#elif defined(__AVX2__)

JAX_DEVOPS_SIMD Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
JAX_DEVOPS_SIMD Doubles Fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
JAX_DEVOPS_SIMD Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
JAX_DEVOPS_SIMD Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
JAX_DEVOPS_SIMD Floats Rint(Floats x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
JAX_DEVOPS_SIMD Floats FromF16(HalfBits x) { return _mm256_cvtph_ps(__m128i(x)); }
JAX_DEVOPS_SIMD HalfBits ToF16(Floats x) { return HalfBits(_mm256_cvtps_ph(x, 0)); }
JAX_DEVOPS_SIMD FloatBits Extend(HalfBits x) { return FloatBits(_mm256_cvtepu16_epi32(__m128i(x))); }
JAX_DEVOPS_SIMD HalfBits Shorten(FloatBits x) {
  return HalfBits(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
// There is no masked store here, since AMD's CPUs run it slower than the portable code.
JAX_DEVOPS_SIMD Floats LoadLanes(const float* p, int64_t n) { return _mm256_maskload_ps(p, __m256i(FirstLanes<float>(n))); }
JAX_DEVOPS_SIMD Doubles LoadLanes(const double* p, int64_t n) { return _mm256_maskload_pd(p, __m256i(FirstLanes<double>(n))); }

#elif defined(__SSE2__)

JAX_DEVOPS_SIMD Floats Max(Floats a, Floats b) { return _mm_max_ps(a, b); }
JAX_DEVOPS_SIMD Floats Min(Floats a, Floats b) { return _mm_min_ps(a, b); }

#elif defined(__aarch64__)

JAX_DEVOPS_SIMD Floats Fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
JAX_DEVOPS_SIMD Doubles Fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
JAX_DEVOPS_SIMD Floats Rint(Floats x) { return vrndnq_f32(x); }
JAX_DEVOPS_SIMD Floats FromF16(HalfBits x) { return vcvt_f32_f16(float16x4_t(x)); }
JAX_DEVOPS_SIMD HalfBits ToF16(Floats x) { return HalfBits(vcvt_f16_f32(x)); }

#endif
// clang-format on

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
