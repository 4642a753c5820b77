// cross: a thread per vector. Its neighbours' loads bring in the rest of each cache line.
#include "gpu/kernels/cross.h"

#include "gpu/device/pack.h"

// Rounding both products makes the cross product of a vector with itself exactly 0.
#pragma clang fp contract(off)

namespace jax_devops::gpu {

template <class T>
struct Complex {
  T real, imag;
  friend JAX_DEVOPS_DEVICE Complex operator*(Complex a, Complex b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
  friend JAX_DEVOPS_DEVICE Complex operator-(Complex a, Complex b) {
    return {a.real - b.real, a.imag - b.imag};
  }
};

template <class T, class C>
JAX_DEVOPS_DEVICE void Cross(const CrossParams& p) {
  const int64_t index = BlockIndex(p.grid) * kCrossThreads + ThreadIndex();
  if (index >= p.count) return;
  const auto at = p.batch.At(index);
  C a[3], b[3];
  for (int i = 0; i < 3; ++i) {
    a[i] = static_cast<const T*>(p.a)[at[0] + i * p.component_stride[0]];
    b[i] = static_cast<const T*>(p.b)[at[1] + i * p.component_stride[1]];
  }
  for (int i = 0; i < 3; ++i) {
    const int j = (i + 1) % 3, k = (i + 2) % 3;
    static_cast<T*>(p.out)[at[2] + i * p.component_stride[2]] = T(a[j] * b[k] - a[k] * b[j]);
  }
}

#define JAX_DEVOPS_CROSS(name, T, C) \
  JAX_DEVOPS_KERNEL(kCrossThreads) cross_##name(const CrossParams p) { Cross<T, C>(p); }
#define JAX_DEVOPS_FLOAT_CROSS(T) JAX_DEVOPS_CROSS(T, T, Compute<T>)
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_FLOAT_CROSS)
JAX_DEVOPS_CROSS(c64, Complex<f32>, Complex<f32>)
JAX_DEVOPS_CROSS(c128, Complex<f64>, Complex<f64>)
// Unsigned arithmetic wraps, and gives the bits of either sign.
JAX_DEVOPS_CROSS(i8, u8, u32)
JAX_DEVOPS_CROSS(i16, u16, u32)
JAX_DEVOPS_CROSS(i32, u32, u32)
JAX_DEVOPS_CROSS(i64, u64, u64)

}  // namespace jax_devops::gpu
