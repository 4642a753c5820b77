#pragma once

#include "core/dtype.h"

namespace jax_devops::ops {

// The epilogue of gemm and conv. The values are those of the attribute `activation`.
enum class Activation : int32_t {
  kNone = 0,
  kRelu = 1,  // NaN stays NaN.
  kGelu = 2,  // The tanh form: x / (1 + exp(-2 * sqrt(2 / pi) * (x + 0.044715 * x^3))).
};

}  // namespace jax_devops::ops
