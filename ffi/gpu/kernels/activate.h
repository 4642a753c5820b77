#pragma once

#include "gpu/kernels/elementwise.h"
#include "ops/activation.h"

namespace jax_devops::gpu {

struct ActivateParams : Elements {
  const void* dy;  // Null for the activation itself.
  ops::Activation activation;
};

}  // namespace jax_devops::gpu
