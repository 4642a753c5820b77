#include "ascend/cann/device.h"
#include "ascend/launch.h"
#include "ascend/launch/padding.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

Array ImagesAt(const void* data, const ops::ColumnsShape& op) {
  return Array::Dense(data, op.dtype,
                      {op.images, op.channels, op.window.h.input, op.window.w.input});
}

Array ColumnsAt(const void* data, const ops::ColumnsShape& op) {
  const ops::WindowAxis &h = op.window.h, &w = op.window.w;
  return Array::Dense(data, op.dtype,
                      {op.images, op.channels * h.kernel * w.kernel, h.output * w.output});
}

// The first 910 has a kernel for neither op, so there they go through a view for each tap. Calls
// body(pixels, rows) with what the tap reads and writes, both as [N, C, oh, ow].
template <class Body>
void ForEachTap(const ops::Window& window, const Array& padded, const Array& columns, Body body) {
  const int64_t places = window.h.output * window.w.output;
  const int64_t taps = window.h.kernel * window.w.kernel;
  const Dims strides = {columns.strides[0], taps * places, window.w.output, 1};
  for (int64_t tap = 0; tap < taps; ++tap) {
    const Array pixels = TapPixels(padded, window, tap);
    body(pixels, columns.Slice(1, tap, 1).View(pixels.dims, strides));
  }
}

}  // namespace

void Launch(const ops::Im2col& op, Queue& queue) {
  if (IsFirstSeries()) {
    return ForEachTap(op.window, WriteOut(queue, ImagesAt(op.x, op), op.window),
                      ColumnsAt(op.columns, op),
                      [&](const Array& pixels, const Array& rows) { Store(queue, rows, pixels); });
  }
  const PlainWindow window = Simplify(op.window);
  queue.Call(acl::kIm2col, Pad(queue, ImagesAt(op.x, op), op.window), window.kernel,
             window.dilation, window.padding, window.stride, ColumnsAt(op.columns, op));
}

void Launch(const ops::Col2im& op, Queue& queue) {
  const PlainWindow window = Simplify(op.window);
  const Array columns = Widen(queue, ColumnsAt(op.columns, op)), x = ImagesAt(op.x, op);
  if (IsFirstSeries()) {
    const Array padded = Canvas(queue, Bits(queue, columns.dtype, 0), x.dims, op.window);
    ForEachTap(op.window, padded, columns, [&](const Array& pixels, const Array& rows) {
      Store(queue, pixels, Add(queue, pixels, rows));
    });
    return Store(queue, x, Interior(padded, op.window));
  }
  const Array sums =
      Destination(queue, x, columns.dtype, Joined({op.images, op.channels}, window.size));
  queue.Call(acl::kIm2colBackward, columns, window.size, window.kernel, window.dilation,
             window.padding, window.stride, sums);
  Store(queue, x, window.written_out ? Interior(sums, op.window) : sums);
}

}  // namespace jax_devops::ascend
