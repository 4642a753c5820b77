#pragma once

#include "core/batch.h"
#include "core/dtype.h"
#include "ops/activation.h"
#include "ops/window.h"

namespace jax_devops::ops {

// One example has dense x [images, channels, H, W], w [filters, channels / groups, kh, kw] and
// y [images, filters, oh, ow]; or, with channels_last, x [images, H, W, channels],
// w [kh, kw, channels / groups, filters] and y [images, oh, ow, filters].
// Buffers have batch axes before these, which broadcast. A batch axis along which the weights are
// shared has already been folded into `images` where the strides allow it.
// Attributes: groups, channels_last and those of a Window; optionally highest_precision.
// A sum may be empty, as with no channels, and is then 0.
struct ConvShape {
  Dtype dtype;
  int64_t images, channels, filters, groups;
  Window window;
  bool channels_last;
  bool highest_precision;  // Each output must be summed from its own terms, as Winograd does not.
};

// (x, w[, bias][, residual]) -> (y). More attributes: activation, has_bias, has_residual.
struct Conv : ConvShape {
  enum { kX, kW, kBias, kResidual, kY };
  const void* x;
  const void* w;
  const void* bias;      // [filters], or null.
  const void* residual;  // Shaped like y, or null.
  void* y;
  Batch<5> batch;
  Activation activation;
};

// (dy, w) -> (dx): the transpose of the plain convolution in x.
struct ConvInputGrad : ConvShape {
  enum { kDy, kW, kDx };
  const void* dy;
  const void* w;
  void* dx;
  Batch<3> batch;
};

// (x, dy) -> (dw): the transpose of the plain convolution in w, which sums over `images`.
struct ConvWeightGrad : ConvShape {
  enum { kX, kDy, kDw };
  const void* x;
  const void* dy;
  void* dw;
  Batch<3> batch;
};

}  // namespace jax_devops::ops
