#pragma once

#include "core/dtype.h"

namespace jax_devops::ops {

// A sliding window along one image axis: tap t of output o reads input
// o * stride + t * dilation - pad, and a position outside [0, input) holds 0.
struct WindowAxis {
  int64_t input, output, kernel, stride, dilation, pad;
};

// An axis that the images lack.
inline constexpr WindowAxis kUnitAxis{1, 1, 1, 1, 1, 0};

// A window over [W], [H, W] or [D, H, W]. Outputs and kernels are at least 1.
// Attributes: stride [rank], dilation [rank], and padding [2 * rank], which is before and after
// each axis in turn. Each value is below 2^31.
struct Window {
  WindowAxis h, w;           // With rank 1, h is kUnitAxis.
  WindowAxis d = kUnitAxis;  // Unless the rank is 3.
  int rank = 2;
};

}  // namespace jax_devops::ops
