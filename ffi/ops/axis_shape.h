#pragma once

#include "core/dtype.h"

namespace jax_devops::ops {

// Dense [outer, length, inner] arrays, normalized along the middle axis.
struct AxisShape {
  Dtype dtype;
  int64_t outer, length, inner;
};

}  // namespace jax_devops::ops
