// CANN's windows pad both ends of an axis alike, and by a limited amount. Any other padding is
// written out.
#pragma once

#include "ascend/cann/queue.h"
#include "ops/window.h"

namespace jax_devops::ascend {

// A window as CANN takes it. Each member is (height, width).
struct PlainWindow {
  Dims size, kernel, dilation, padding, stride;
  bool written_out;  // If so, `size` includes the padding, and `padding` is 0.
};

PlainWindow Simplify(const ops::Window& window);

// Images [N, C, H, W] of zeros, with room for the input and all of its padding.
Array PaddedZeros(Queue& queue, Dtype dtype, const Dims& dims, const ops::Window& window);
// Images [N, C, H, W] with their padding written out.
Array WriteOut(Queue& queue, const Array& images, const ops::Window& window);
// Images [N, C, H, W], as CANN must be given them under Simplify(window).
Array Pad(Queue& queue, const Array& images, const ops::Window& window);

// The part of written-out images that is not padding.
Array Interior(const Array& padded, const ops::Window& window);

}  // namespace jax_devops::ascend
