#pragma once

#include "core/dtype.h"

namespace jax_devops::ops {

// A sliding window along one image axis: tap t of output o reads input
// o * stride + t * dilation - pad, and a position outside [0, input) holds 0.
struct WindowAxis {
  int64_t input, output, kernel, stride, dilation, pad;
};

// Attributes: stride [2], dilation [2], padding [top, bottom, left, right], each below 2^31.
struct Window {
  WindowAxis h, w;  // Outputs and kernels are at least 1.
};

}  // namespace jax_devops::ops
