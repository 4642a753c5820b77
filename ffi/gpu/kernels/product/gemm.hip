#include "gpu/kernels/product/gemm.h"

namespace jax_devops::gpu::product {

#define JAX_DEVOPS_GEMM(T, name, kind)                                   \
  JAX_DEVOPS_KERNEL_FITTING(kThreads, (Block<T, kind>::kShape.resident)) \
  gemm_##name##_##T(const StridedProduct p) { Gemm<Block<T, kind>>(p); }
#define JAX_DEVOPS_KERNELS(T)                 \
  JAX_DEVOPS_GEMM(T, large, TileKind::kLarge) \
  JAX_DEVOPS_GEMM(T, small, TileKind::kSmall) \
  JAX_DEVOPS_GEMM(T, skinny, TileKind::kSkinny)
JAX_DEVOPS_KERNELS(f16)
JAX_DEVOPS_KERNELS(bf16)
JAX_DEVOPS_KERNELS(f32)
JAX_DEVOPS_GEMM(f64, plain, TileKind::kPlain)

}  // namespace jax_devops::gpu::product
