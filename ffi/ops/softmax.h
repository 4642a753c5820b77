#pragma once

#include "ops/axis_shape.h"

namespace jax_devops::ops {

// (x) -> (y). Attribute: axis.
struct Softmax : AxisShape {
  const void* x;
  void* y;
};

// (y, dy) -> (dx), with dx = y * (dy - sum(y * dy)). Attribute: axis.
struct SoftmaxGrad : AxisShape {
  const void* y;
  const void* dy;
  void* dx;
};

}  // namespace jax_devops::ops
