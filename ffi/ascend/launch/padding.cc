#include "ascend/launch/padding.h"

#include <algorithm>

#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

constexpr int64_t kMaxPadding = 255;  // Convolution's limit.

int64_t Span(const ops::WindowAxis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

// Whether the same padding at the far end gives the same outputs.
bool IsSymmetric(const ops::WindowAxis& axis) {
  const int64_t room = axis.input + 2 * axis.pad - Span(axis);
  return axis.input > 0 && axis.pad <= kMaxPadding && room >= 0 &&
         room / axis.stride + 1 == axis.output;
}

// Room for the input and for every window. What lies past the last window is less than a stride.
int64_t FullSize(const ops::WindowAxis& axis) {
  return std::max((axis.output - 1) * axis.stride + Span(axis), axis.pad + axis.input);
}

}  // namespace

PlainWindow Simplify(const ops::Window& window) {
  const auto &h = window.h, &w = window.w;
  const bool plain = IsSymmetric(h) && IsSymmetric(w);
  return {plain ? Dims{h.input, w.input} : Dims{FullSize(h), FullSize(w)},
          {h.kernel, w.kernel},
          {h.dilation, w.dilation},
          plain ? Dims{h.pad, w.pad} : Dims{0, 0},
          {h.stride, w.stride},
          !plain};
}

Array PaddedZeros(Queue& queue, Dtype dtype, const Dims& dims, const ops::Window& window) {
  const Array padded =
      queue.Empty(dtype, {dims[0], dims[1], FullSize(window.h), FullSize(window.w)});
  Store(queue, padded, Bits(queue, dtype, 0));
  return padded;
}

Array WriteOut(Queue& queue, const Array& images, const ops::Window& window) {
  const Array padded = PaddedZeros(queue, images.dtype, images.dims, window);
  if (Product(images.dims) > 0) Store(queue, Interior(padded, window), images);
  return padded;
}

Array Pad(Queue& queue, const Array& images, const ops::Window& window) {
  return Simplify(window).written_out ? WriteOut(queue, images, window) : images;
}

Array Interior(const Array& padded, const ops::Window& window) {
  return padded.Slice(2, window.h.pad, window.h.input).Slice(3, window.w.pad, window.w.input);
}

}  // namespace jax_devops::ascend
