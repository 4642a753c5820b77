// An activation as a step of its own. Differentiation takes it out of gemm and conv, since most
// slopes need its input.
#pragma once

#include "ops/activation.h"
#include "ops/elementwise.h"

namespace jax_devops::ops {

// Attribute: activation, not none. -inf counts as a finite sum that overflowed 16 bits, and
// gives 0.
struct Activate : Elementwise {
  Activation activation;
};

// (x, dy) -> (y), of one shape. Attribute: activation. y is dy times its slope at x, but
// relu's slope of 0 also stops a dy that is not finite.
struct ActivateGrad : Activate {
  const void* dy;
};

}  // namespace jax_devops::ops
