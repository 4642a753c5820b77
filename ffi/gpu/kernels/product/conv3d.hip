// Over volumes. The third axis costs registers and arithmetic, which planes are spared.
#include "gpu/kernels/product/conv.h"

namespace jax_devops::gpu::product {

JAX_DEVOPS_CONV_MODULE(conv3d, 3)

}  // namespace jax_devops::gpu::product
