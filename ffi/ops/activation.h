#pragma once

#include "core/dtype.h"

namespace jax_devops::ops {

// What a kernel applies last. The values are those of the attribute `activation`.
// Back ends switch on it with no default, so one that lacks a new value does not compile.
enum class Activation : int32_t {
  kNone = 0,
  kRelu = 1,       // NaN stays NaN.
  kGelu = 2,       // The tanh form: x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
  kSilu = 3,       // x * sigmoid(x)
  kGeluExact = 4,  // x * (1 + erf(x / sqrt(2))) / 2
};

inline constexpr double kGeluLinear = 1.59576912160573071;  // 2 * sqrt(2 / pi)
inline constexpr double kGeluCubic = kGeluLinear * 0.044715;
// Beyond this, every slope is 0 or 1 even in float64, and its formula could give 0 * infinity.
inline constexpr double kFlatBeyond = 800;

// Whether it adds no rounding of its own.
constexpr bool IsExact(Activation activation) {
  return activation == Activation::kNone || activation == Activation::kRelu;
}

}  // namespace jax_devops::ops
