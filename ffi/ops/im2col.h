#pragma once

#include "core/dtype.h"
#include "ops/window.h"

namespace jax_devops::ops {

// Images are [..., channels, H, W] and columns [..., channels * kh * kw, oh * ow].
// Attributes: kernel_size [2] and those of a Window.
struct ColumnsShape {
  Dtype dtype;
  int64_t images, channels;
  Window window;
};

// (x) -> (columns).
struct Im2col : ColumnsShape {
  const void* x;
  void* columns;
};

// (columns) -> (x).
struct Col2im : ColumnsShape {
  const void* columns;
  void* x;
};

}  // namespace jax_devops::ops
