#pragma once

#include "core/batch.h"
#include "core/dtype.h"
#include "ops/activation.h"
#include "ops/window.h"

namespace jax_devops::ops {

// One example has dense x [images, channels, inputs...], w [filters, channels / groups, kernel...]
// and y [images, filters, outputs...], with as many spatial axes as the window; or, with
// channels_last, x [images, inputs..., channels], w [kernel..., channels / groups, filters] and
// y [images, outputs..., filters].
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

// In elements, and 0 along an axis that is broadcast.
struct ImageStrides {
  int64_t image, channel, d, h, w;
};

// (x, w[, bias][, residual]) -> (y). More attributes: activation, has_bias, has_residual.
struct Conv : ConvShape {
  enum { kX, kW, kBias, kResidual, kY };
  const void* x;
  const void* w;
  const void* bias;      // [filters], or null.
  const void* residual;  // Has the axes of y, of which any may have size 1; or null.
  void* y;
  Batch<5> batch;
  Activation activation;
  ImageStrides residual_strides;

  bool ResidualBroadcasts() const {
    const auto& [image, channel, d, h, w] = residual_strides;
    return residual &&
           ((images > 1 && !image) || (filters > 1 && !channel) || (window.d.output > 1 && !d) ||
            (window.h.output > 1 && !h) || (window.w.output > 1 && !w));
  }
};

// (x, w[, bias]) -> (y): ConvInputGrad, then activation(y + bias). The shape is that of the
// convolution that it transposes, so x has `filters` channels and the window's outputs, and y has
// `channels` and its inputs. More attributes: activation, has_bias; on the CPU, optionally
// mirrored.
struct ConvTranspose : ConvShape {
  enum { kX, kW, kBias, kY };
  const void* x;
  const void* w;
  const void* bias;  // [channels], or null.
  void* y;
  Batch<4> batch;
  Activation activation;
  // w is flipped and leads from `filters` to `channels`, as a convolution of x with gaps has it.
  bool mirrored = false;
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
