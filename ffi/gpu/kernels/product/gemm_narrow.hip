// Products in float32 with one operand of 16 bits, which is A if the product is transposed.
#include "gpu/kernels/product/gemm.h"

namespace jax_devops::gpu::product {

#define JAX_DEVOPS_GEMM(name, kind, ...)                                   \
  JAX_DEVOPS_KERNEL_FITTING(kThreads, (Block<f32, kind>::kShape.resident)) \
  gemm_narrow_##name##_f32(const StridedProduct p) { Gemm<Block<f32, kind>>(p, __VA_ARGS__); }
#define JAX_DEVOPS_KERNELS(name, kind)                \
  JAX_DEVOPS_GEMM(a_##name, kind, Widening{p.narrow}) \
  JAX_DEVOPS_GEMM(b_##name, kind, {}, Widening{p.narrow})
JAX_DEVOPS_KERNELS(large, TileKind::kLarge)
JAX_DEVOPS_KERNELS(small, TileKind::kSmall)
JAX_DEVOPS_KERNELS(skinny, TileKind::kSkinny)

}  // namespace jax_devops::gpu::product
