#pragma once

#include "core/batch.h"
#include "core/dtype.h"

namespace jax_devops::ops {

// (a, b) -> (out), all of one rank; a and b broadcast. Attribute: axis.
struct Cross {
  enum { kA, kB, kOut };
  Dtype dtype;
  const void* a;
  const void* b;
  void* out;
  Batch<3> batch;               // Every axis but `axis`.
  int64_t component_stride[3];  // Along `axis`; 0 for an operand of size 1 there.
};

}  // namespace jax_devops::ops
