// Over lines and planes.
#include "gpu/kernels/product/conv.h"

namespace jax_devops::gpu::product {

JAX_DEVOPS_CONV_MODULE(conv, 2)

}  // namespace jax_devops::gpu::product
