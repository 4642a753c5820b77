#pragma once

#include "core/dtype.h"

namespace jax_devops::ops {

// (x) -> (y), of one shape. y may be the same memory as x.
struct Elementwise {
  Dtype dtype;
  const void* x;
  void* y;
  int64_t count;
};

struct Relu : Elementwise {};

// Attribute: alpha.
struct LeakyRelu : Elementwise {
  double alpha;
};

// Attribute: alpha, finite and not 0 in the compute type.
struct Celu : Elementwise {
  double alpha;
};

// Attribute: decimals.
struct Round : Elementwise {
  int32_t decimals;  // Clamped to +-400, beyond which no result changes.
  double power;      // 10^|decimals| rounded to the compute type, so it may be infinite.
};

// `dtype` is that of x.
struct Cast : Elementwise {
  Dtype to;
};

}  // namespace jax_devops::ops
