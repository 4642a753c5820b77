// Convolutions and their gradients as implicit products: no im2col array is ever stored.
#include "gpu/kernels/product/epilogue.h"
#include "gpu/kernels/product/gather_loader.h"

namespace jax_devops::gpu::product {

template <class T, TileKind kKind, class Index>
JAX_DEVOPS_DEVICE void Conv(const GatherProduct<Index>& p) {
  using B = Block<T, kKind>;
  constexpr int kRun = B::kPlain ? 1 : kPackSize<T>;
  const Work work = FindWork<B>(p);
  if (work.row >= p.m) return;
  const auto make_a = [&](Major major) __attribute__((always_inline)) {
    return GatherLoader<T, kRun, Index, Side::kA, B::kRows, B::kDepth>(
        p.gather, static_cast<const T*>(p.a) + work.offsets[Product::kA], major, work.row, p.m,
        work.term);
  };
  const auto make_b = [&](Major major) __attribute__((always_inline)) {
    return GatherLoader<T, kRun, Index, Side::kB, B::kColumns, B::kDepth>(
        p.gather, static_cast<const T*>(p.b) + work.offsets[Product::kB], major, work.column, p.n,
        work.term);
  };
  Epilogue<B>::Run(p, work, Multiply<B>(p, work, make_a, make_b));
}

#define JAX_DEVOPS_CONV(T, name, kind, Index)                            \
  JAX_DEVOPS_KERNEL_FITTING(kThreads, (Block<T, kind>::kShape.resident)) \
  conv_##name##_##T(const GatherProduct<Index> p) { Conv<T, kind>(p); }
#define JAX_DEVOPS_KERNELS(T)                          \
  JAX_DEVOPS_CONV(T, large, TileKind::kLarge, int32_t) \
  JAX_DEVOPS_CONV(T, small, TileKind::kSmall, int32_t)
JAX_DEVOPS_KERNELS(f16)
JAX_DEVOPS_KERNELS(bf16)
JAX_DEVOPS_KERNELS(f32)

#define JAX_DEVOPS_PLAIN_KERNEL(T) JAX_DEVOPS_CONV(T, plain, TileKind::kPlain, int64_t)
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_PLAIN_KERNEL)

}  // namespace jax_devops::gpu::product
