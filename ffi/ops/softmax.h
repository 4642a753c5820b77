#pragma once

#include "core/dtype.h"

namespace jax_devops::ops {

// Dense [outer, length, inner] arrays, normalized along the middle axis.
struct SoftmaxShape {
  Dtype dtype;
  int64_t outer, length, inner;
};

// (x) -> (y). Attribute: axis.
struct Softmax : SoftmaxShape {
  const void* x;
  void* y;
};

// (y, dy) -> (dx), with dx = y * (dy - sum(y * dy)). Attribute: axis.
struct SoftmaxGrad : SoftmaxShape {
  const void* y;
  const void* dy;
  void* dx;
};

}  // namespace jax_devops::ops
