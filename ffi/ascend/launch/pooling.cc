// max_pool and avg_pool of every rank, on CANN's 3-D pools. These pad both ends alike, and by at
// most half of a window, so all padding is written out.
#include <limits>

#include "ascend/launch.h"
#include "ascend/launch/padding.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

// A call's arrays, as [N, C, D, H, W], and CANN's operators for written-out images.
struct Pooler {
  Queue& queue;
  ops::Window window;
  Dims kernel, stride;
  Array x, y;

  template <class Op>
  Pooler(const Op& op, Queue& on) : queue(on), window(op.window) {
    window.rank = 3;
    const auto images = [&](const void* data, int64_t ops::WindowAxis::* size) {
      const Dims dims = Joined({op.images, op.channels}, Each(window, size));
      return ImagesOf(data, op.dtype, dims, op.channels_last);
    };
    x = images(op.x, &ops::WindowAxis::input);
    y = images(op.y, &ops::WindowAxis::output);
    kernel = Each(window, &ops::WindowAxis::kernel);
    stride = Each(window, &ops::WindowAxis::stride);
  }

  Array Maxima(const Array& padded) const {
    const Array out = queue.Empty(padded.dtype, y.dims);
    queue.Call(acl::kMaxPool3dWithArgmax, padded, kernel, stride, /*padding=*/Dims{0, 0, 0},
               /*dilation=*/Dims{1, 1, 1}, /*ceil_mode=*/false, out,
               queue.Empty(Dtype::kI32, y.dims));
    return out;
  }

  Array Sums(const Array& padded) const {
    const Array out =
        queue.Empty(padded.dtype, y.Slice(0, 0, padded.dim(0)).Slice(1, 0, padded.dim(1)).dims);
    queue.Call(acl::kAvgPool3d, padded, kernel, stride, /*padding=*/Dims{0, 0, 0},
               /*ceil_mode=*/false, /*count_padding=*/true, /*divisor=*/1, out);
    return out;
  }
};

}  // namespace

// CANN promises nothing for NaN and -Inf. So it pools the other values, and then marks, of which
// the largest tells whether a window holds a NaN, a number, or neither.
void Launch(const ops::MaxPool& op, Queue& queue) {
  using Limits = std::numeric_limits<float>;
  const Pooler pool(op, queue);
  const auto number = [&](double value) { return Number(queue, Dtype::kF32, value); };
  const Array lowest = number(-Limits::infinity());
  const Array neither = number(0), some_number = number(1), some_nan = number(2);
  const Array x =
      Widen(queue, WriteOut(queue, pool.x, pool.window, Convert(queue, lowest, op.dtype)));
  const Array is_number = Less(queue, lowest, x);
  const Array maxima = pool.Maxima(Where(queue, is_number, x, number(Limits::lowest())));
  const Array marks = pool.Maxima(
      Where(queue, is_number, some_number, Where(queue, Differs(queue, x, x), some_nan, neither)));
  const Array special =
      Where(queue, Less(queue, marks, some_number), lowest, number(Limits::quiet_NaN()));
  Store(queue, pool.y, Where(queue, Differs(queue, marks, some_number), special, maxima));
}

void Launch(const ops::AvgPool& op, Queue& queue) {
  const Pooler pool(op, queue);
  const Array sums = pool.Sums(Widen(queue, WriteOut(queue, pool.x, pool.window)));
  Array counts = Number(queue, sums.dtype, op.count_padding ? Product(pool.kernel) : 1);
  if (!op.count_padding) {
    const Array ones = counts.BroadcastTo(pool.x.Slice(0, 0, 1).Slice(1, 0, 1).dims);
    counts = pool.Sums(WriteOut(queue, ones, pool.window));
  }
  Store(queue, pool.y, Divide(queue, sums, counts));
}

}  // namespace jax_devops::ascend
