// Operations whose results the language defines, so that the compiler's idea of each instruction
// can be held against the emulator's.
#include "probe.h"

using f16 = _Float16;
using bf16 = __bf16;
using u64 = unsigned long;
using f16x2 = f16 __attribute__((ext_vector_type(2)));
using f32x2 = float __attribute__((ext_vector_type(2)));
using i16x2 = short __attribute__((ext_vector_type(2)));

#define MAP(name, In, Out, expression)            \
  KERNEL name(const In* x, const In* y, Out* z) { \
    const In a = x[Index()], b = y[Index()];      \
    z[Index()] = expression;                      \
  }

MAP(divide_f32, float, float, a / b)
MAP(divide_f64, double, double, a / b)
MAP(divide_i32, int, int, b > 0 ? a / b : 0)
MAP(divide_i64, long, long, b > 0 ? a / b : 0)
MAP(remainder_u64, u64, u64, b ? a % b : 0)
MAP(sqrt_f32, float, float, __builtin_sqrtf(a))
MAP(sqrt_f64, double, double, __builtin_sqrt(a))
MAP(max_f32, float, float, a != a || b != b ? 0 : __builtin_fmaxf(-a, __builtin_fabsf(b)))
MAP(f32_to_f16, float, f16, f16(a))
MAP(f32_to_bf16, float, bf16, bf16(a))
MAP(f64_to_f16, double, f16, f16(a))
MAP(f16_to_f32, f16, float, float(a) * float(b) + 1.f)
MAP(i64_to_f32, long, float, float(a))
MAP(u64_to_f64, u64, double, double(a))
MAP(packed_f16, f16x2, f16x2, a.yx * -b)
MAP(packed_f32, f32x2, f32x2, a.yx - b.xx)
MAP(packed_i16, i16x2, i16x2, __builtin_elementwise_max(a* b.yx, b >> 3))
MAP(bytes, unsigned, unsigned, (a >> 8 & 255) * (b >> 24) + __builtin_bswap32(a))

// The same on values that the whole wave shares, which keeps them in the scalar unit.
KERNEL uniform_divide(const u64* __restrict x, const u64* __restrict y, u64* __restrict z) {
  const int i = __builtin_amdgcn_workgroup_id_x();
  z[i] = x[i] / (y[i] | 1) + __builtin_clzl(x[i] | 1) + (long(y[i]) >> (x[i] & 63));
}

// The compiler turns an atomic on one address into a scan over the wave.
KERNEL tickets(const int* x, int* total, int* before) {
  before[Thread()] = __atomic_fetch_add(total, x[Thread()], __ATOMIC_RELAXED);
}

__attribute__((constant)) const int kPrimes[] = {2, 3, 5, 7, 11, 13, 17, 19};
KERNEL primes(int* z) { z[Thread()] = kPrimes[Thread() % 4 + 4]; }

KERNEL positions(int* z) {
  const int item = __builtin_amdgcn_workitem_id_x() + 4 * __builtin_amdgcn_workitem_id_y() +
                   12 * __builtin_amdgcn_workitem_id_z();
  const int group = __builtin_amdgcn_workgroup_id_x() + 2 * __builtin_amdgcn_workgroup_id_y() +
                    6 * __builtin_amdgcn_workgroup_id_z();
  z[group * 24 + item] = __builtin_amdgcn_workgroup_size_y() + __builtin_amdgcn_grid_size_x();
}

extern SHARED float lds[];

KERNEL strided(const float* x, float* z, int stride) {
  lds[Thread() * stride] = x[Thread() / 2];
  Barrier();
  z[Thread()] = lds[0];
}

// One matrix instruction on registers as they lie in memory, lane after lane.
template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

#define PRODUCT(name, In, Out, instruction, ...)                                                 \
  KERNEL name(const In* a, const In* b, Out* c) {                                                \
    c[Thread()] = instruction(a[Thread()], b[Thread()], c[Thread()] __VA_OPT__(, ) __VA_ARGS__); \
  }

using f16x4 = Vector<f16, 4>;
using f16x8 = Vector<f16, 8>;
using f16x16 = Vector<f16, 16>;
using f32x4 = Vector<float, 4>;
using f32x8 = Vector<float, 8>;
using f32x16 = Vector<float, 16>;

#if defined(__GFX9__)
PRODUCT(product_16x16x4, float, f32x4, __builtin_amdgcn_mfma_f32_16x16x4f32, 0, 0, 0)
PRODUCT(product_16x16x16, f16x4, f32x4, __builtin_amdgcn_mfma_f32_16x16x16f16, 0, 0, 0)
PRODUCT(product_32x32x8, f16x4, f32x16, __builtin_amdgcn_mfma_f32_32x32x8f16, 0, 0, 0)
#elif defined(__GFX11__)
PRODUCT(product_16x16x16, f16x16, f32x8, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32)
#else
PRODUCT(product_16x16x16, f16x8, f32x8, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12)
#endif
