#pragma once

#include "core/dtype.h"
#include "ops/window.h"

namespace jax_devops::ops {

// x is [..., channels, spatial...], or with channels last [..., spatial..., channels], and y has
// the window's outputs in place of its inputs. Their leading axes are equal.
// Attributes: channels_last, kernel_size [rank], and those of a Window, whose dilation must be 1.
struct PoolShape {
  Dtype dtype;
  bool channels_last;
  int64_t images, channels;
  Window window;  // Has fewer than 2^31 taps. An input may be 0, and a window wholly padding.
};

// (x) -> (y). NaN is the largest value, and a window with no pixel gives -inf.
struct MaxPool : PoolShape {
  const void* x;
  void* y;
};

// (x) -> (y, argmax). argmax has y's shape and counts the window's taps in row-major order, padding
// included. It names the first NaN, or else the first pixel that is a maximum, or else is -1.
struct MaxPoolArgmax : MaxPool {
  int32_t* argmax;
};

// (dy, argmax) -> (dx). An argmax that names no pixel contributes nothing.
struct MaxPoolGrad : PoolShape {
  const void* dy;
  const int32_t* argmax;
  void* dx;
};

// (x) -> (y). With the attribute count_padding a sum is divided by the number of taps, and without
// by that of the pixels, so that a window with none gives NaN.
struct AvgPool : PoolShape {
  const void* x;
  void* y;
  bool count_padding;
};

// (dy) -> (dx), the transpose of AvgPool with the same attributes.
struct AvgPoolGrad : PoolShape {
  const void* dy;
  void* dx;
  bool count_padding;
};

// Both layouts as one: x is [planes, D, H, W, channels], where channels that come first count as
// planes. Axes that one window covers whole are merged into w, which moves no tap.
struct PoolPlanes {
  int64_t planes, channels;
  WindowAxis d, h, w;
};

JAX_DEVOPS_INLINE PoolPlanes AsPlanes(const PoolShape& op) {
  const int64_t inner = op.channels_last ? op.channels : 1, outer = op.channels / inner;
  PoolPlanes p{op.images * outer, inner, op.window.d, op.window.h, op.window.w};
  for (int merges = 0; merges < 2; ++merges) {
    if (p.w.output != 1 || p.w.pad != 0 || p.w.kernel != p.w.input) break;
    if (p.w.input > 1) {
      if (p.h.output != 1 || p.h.pad != 0 || p.h.kernel != p.h.input) break;
      p.h.input = p.h.kernel = p.h.stride = p.h.input * p.w.input;
    }
    p.w = p.h;
    p.h = p.d;
    p.d = kUnitAxis;
  }
  return p;
}

}  // namespace jax_devops::ops
