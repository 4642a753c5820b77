#include "gpu/kernels/elementwise.h"

#include "gpu/device/math.h"
#include "gpu/device/pack.h"
#include "gpu/device/wave.h"

namespace jax_devops::gpu {

template <class T>
JAX_DEVOPS_DEVICE void LeakyRelu(const ElementwiseParams& p) {
  const int64_t i = BlockIndex(p.grid) * kElementwiseThreads + ThreadIndex();
  if (i >= p.count) return;
  const Compute<T> x = static_cast<const T*>(p.x)[i];
  static_cast<T*>(p.y)[i] = T(x >= 0 ? x : x * Compute<T>(p.alpha));
}

#define JAX_DEVOPS_KERNELS(T)                                                        \
  JAX_DEVOPS_KERNEL(kElementwiseThreads) leaky_relu_##T(const ElementwiseParams p) { \
    LeakyRelu<T>(p);                                                                 \
  }
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_KERNELS)

}  // namespace jax_devops::gpu
