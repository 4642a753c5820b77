#pragma once

#include "core/batch.h"
#include "core/dtype.h"

namespace jax_devops::ops {

// (x, scale, bias, mean, var) -> (y). Attributes: axis, epsilon.
// The vectors are [batch..., channels] in the compute type. Each example of x and y is a dense
// [outer, channels, inner].
struct BatchNorm {
  enum { kX, kScale, kBias, kMean, kVar, kY };
  Dtype dtype;
  const void* x;
  const void* scale;
  const void* bias;
  const void* mean;
  const void* var;
  void* y;
  Batch<6> batch;
  int64_t outer, channels, inner;
  double epsilon;
};

}  // namespace jax_devops::ops
