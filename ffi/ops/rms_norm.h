#pragma once

#include "core/batch.h"
#include "ops/axis_shape.h"

namespace jax_devops::ops {

// (x[, scale]) -> (y). Attributes: axis, epsilon.
// The scale is [batch..., length] in the compute type. The shape is that of one example.
struct RmsNorm : AxisShape {
  enum { kX, kScale, kY };
  const void* x;
  const void* scale;  // Or null.
  void* y;
  Batch<3> batch;
  double epsilon;
};

}  // namespace jax_devops::ops
