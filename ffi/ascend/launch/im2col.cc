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
  const auto& [h, w] = op.window;
  return Array::Dense(data, op.dtype,
                      {op.images, op.channels * h.kernel * w.kernel, h.output * w.output});
}

}  // namespace

void Launch(const ops::Im2col& op, Queue& queue) {
  const PlainWindow window = Simplify(op.window);
  queue.Call(acl::kIm2col, Pad(queue, ImagesAt(op.x, op), op.window), window.kernel,
             window.dilation, window.padding, window.stride, ColumnsAt(op.columns, op));
}

void Launch(const ops::Col2im& op, Queue& queue) {
  const PlainWindow window = Simplify(op.window);
  const Array columns = Widen(queue, ColumnsAt(op.columns, op)), x = ImagesAt(op.x, op);
  const Array sums =
      Destination(queue, x, columns.dtype, Joined({op.images, op.channels}, window.size));
  queue.Call(acl::kIm2colBackward, columns, window.size, window.kernel, window.dilation,
             window.padding, window.stride, sums);
  Store(queue, x, window.written_out ? Interior(sums, op.window) : sums);
}

}  // namespace jax_devops::ascend
