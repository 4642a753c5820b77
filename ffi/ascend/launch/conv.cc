#include "ascend/launch.h"
#include "ascend/launch/padding.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

// Images in either layout, seen as [N, C, H, W].
Array ImagesOf(const ops::Conv& op, const void* data, int64_t offset, int64_t channels,
               int64_t height, int64_t width) {
  if (!op.channels_last) {
    return Array::Dense(data, op.dtype, {op.images, channels, height, width}, offset);
  }
  return Array::Dense(data, op.dtype, {op.images, height, width, channels}, offset)
      .Permute({0, 3, 1, 2});
}

// The weights in either layout, seen as [filters, channels / groups, kh, kw].
Array WeightsOf(const ops::Conv& op, int64_t offset) {
  const int64_t depth = op.channels / op.groups, kh = op.window.h.kernel, kw = op.window.w.kernel;
  if (!op.channels_last) return Array::Dense(op.w, op.dtype, {op.filters, depth, kh, kw}, offset);
  return Array::Dense(op.w, op.dtype, {kh, kw, depth, op.filters}, offset).Permute({3, 2, 0, 1});
}

}  // namespace

void Launch(const ops::Conv& op, Queue& queue) {
  const auto &h = op.window.h, &w = op.window.w;
  const PlainWindow window = Simplify(op.window);
  // CANN adds the bias, then rounds to the operands' dtype. Only relu can follow that without harm.
  const bool rounds_once = !op.residual && ops::IsExact(op.activation);
  const Dtype dtype = rounds_once ? op.dtype : ComputeType(op.dtype);
  for (int64_t example = 0; example < op.batch.count; ++example) {
    const auto at = op.batch.At(example);
    const Array out = ImagesOf(op, op.y, at[op.kY], op.filters, h.output, w.output);
    Array bias, y;
    if (op.bias) {
      bias = Convert(queue, Array::Dense(op.bias, op.dtype, {op.filters}, at[op.kBias]), dtype);
    }
    if (op.channels == 0) {
      y = bias ? bias.Reshape({op.filters, 1, 1}) : Bits(queue, dtype, 0);
    } else {
      const Array x = ImagesOf(op, op.x, at[op.kX], op.channels, h.input, w.input);
      const Array padded = Convert(queue, Pad(queue, x, op.window), dtype);
      const Array weights = Convert(queue, WeightsOf(op, at[op.kW]), dtype);
      y = Destination(queue, out, dtype, out.dims);
      constexpr acl::Format kNchw = acl::Format::kNchw;
      queue.Call(acl::kConvolution, padded.As(kNchw), weights.As(kNchw), bias, window.stride,
                 window.padding, window.dilation, /*transposed=*/false,
                 /*output_padding=*/Dims{0, 0}, op.groups, y.As(kNchw), acl::kKeepDtype);
    }
    if (op.residual) {
      const Array residual =
          ImagesOf(op, op.residual, at[op.kResidual], op.filters, h.output, w.output);
      y = Add(queue, y, Convert(queue, residual, dtype));
    }
    StoreActivated(queue, out, y, op.activation);
  }
}

}  // namespace jax_devops::ascend
