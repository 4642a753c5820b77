#pragma once

#include "core/dtype.h"

namespace jax_devops::ops {

// The epilogue of gemm and conv. The values are those of the attribute `activation`.
// Back ends switch on it with no default, so one that lacks a new value does not compile.
enum class Activation : int32_t {
  kNone = 0,
  kRelu = 1,  // NaN stays NaN.
  kGelu = 2,  // The tanh form: x / (1 + exp(-2 * sqrt(2 / pi) * (x + 0.044715 * x^3))).
};

// Whether it adds no rounding of its own.
constexpr bool IsExact(Activation activation) {
  return activation == Activation::kNone || activation == Activation::kRelu;
}

}  // namespace jax_devops::ops
