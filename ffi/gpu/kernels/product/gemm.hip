#include "gpu/kernels/product/epilogue.h"
#include "gpu/kernels/product/strided_loader.h"

namespace jax_devops::gpu::product {

template <class T, TileKind kKind>
JAX_DEVOPS_DEVICE void Gemm(const StridedProduct& p) {
  using B = Block<T, kKind>;
  const Work work = FindWork<B>(p);
  if (work.row >= p.m) return;
  // The launcher gives the large tile only aligned operands.
  const auto make_a = [&](Major major) __attribute__((always_inline)) {
    return StridedLoader<T, B::kRows, B::kDepth, B::kAsync>(
        static_cast<const T*>(p.a) + work.offsets[Product::kA], p.a_stride, major,
        B::kLarge || p.a_aligned, work.row, p.m, work.term);
  };
  const auto make_b = [&](Major major) __attribute__((always_inline)) {
    return StridedLoader<T, B::kColumns, B::kDepth, B::kAsync>(
        static_cast<const T*>(p.b) + work.offsets[Product::kB], p.b_stride, major,
        B::kLarge || p.b_aligned, work.column, p.n, work.term);
  };
  Epilogue<B>::Run(p, work, Multiply<B>(p, work, make_a, make_b));
}

#define JAX_DEVOPS_GEMM(T, name, kind)                                   \
  JAX_DEVOPS_KERNEL_FITTING(kThreads, (Block<T, kind>::kShape.resident)) \
  gemm_##name##_##T(const StridedProduct p) { Gemm<T, kind>(p); }
#define JAX_DEVOPS_KERNELS(T)                 \
  JAX_DEVOPS_GEMM(T, large, TileKind::kLarge) \
  JAX_DEVOPS_GEMM(T, small, TileKind::kSmall) \
  JAX_DEVOPS_GEMM(T, skinny, TileKind::kSkinny)
JAX_DEVOPS_KERNELS(f16)
JAX_DEVOPS_KERNELS(bf16)
JAX_DEVOPS_KERNELS(f32)
JAX_DEVOPS_GEMM(f64, plain, TileKind::kPlain)

}  // namespace jax_devops::gpu::product
