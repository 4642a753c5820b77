#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

// Keeps every product of two window parameters within 64 bits.
constexpr int64_t kWindowLimit = int64_t{1} << 31;

void RequireInRange(const char* name, int64_t value, int64_t least) {
  Require(value >= least && value < kWindowLimit, name, " must lie in [", least, ", 2^31), got ",
          value);
}

WindowAxis MakeAxis(int64_t input, int64_t kernel, int64_t stride, int64_t dilation, Shape pads) {
  RequireInRange("the kernel size", kernel, 1);
  RequireInRange("stride", stride, 1);
  RequireInRange("dilation", dilation, 1);
  for (int64_t pad : pads) RequireInRange("padding", pad, 0);
  Require(input <= INT64_MAX / 2, "the image is too large: ", input);
  const int64_t padded = input + pads[0] + pads[1], span = dilation * (kernel - 1) + 1;
  Require(span <= padded, "the window spans ", span, " but the padded input only ", padded);
  return {input, (padded - span) / stride + 1, kernel, stride, dilation, pads[0]};
}

}  // namespace

void RequireKind(const Buffer& buffer, bool holds, const char* accepted) {
  Require(holds, buffer.name, " must be ", accepted, ", got ", NameOf(buffer.dtype));
}

void RequireFloat(const Buffer& buffer) { RequireKind(buffer, IsFloat(buffer.dtype), "a float"); }

void RequireDtype(const Buffer& buffer, Dtype dtype) {
  RequireKind(buffer, buffer.dtype == dtype, NameOf(dtype));
}

void RequireShape(const Buffer& buffer, Shape shape) {
  Require(buffer.shape == shape, buffer.name, " must have shape ", shape, ", got ", buffer.shape);
}

void RequireLike(const Buffer& buffer, const Buffer& model) {
  RequireDtype(buffer, model.dtype);
  RequireShape(buffer, model.shape);
}

void RequireLast(const Buffer& buffer, std::initializer_list<int64_t> sizes) {
  const Shape last(sizes.begin(), sizes.size());
  Require(buffer.shape.size() >= last.size() && buffer.last(static_cast<int>(last.size())) == last,
          "the shape of ", buffer.name, " must end in ", last, ", got ", buffer.shape);
}

int64_t BroadcastStride(const Buffer& buffer, int axis, int64_t size) {
  Require(buffer.dim(axis) == size || buffer.dim(axis) == 1, "axis ", axis, " of ", buffer.name,
          " must have size ", size, " or 1, got shape ", buffer.shape);
  return buffer.dim(axis) == 1 ? 0 : buffer.after(axis).count();
}

Activation ParseActivation(Call& call) { return call.Enum("activation", Activation::kGelu); }

Window ParseWindow(Call& call, int64_t height, int64_t width, int64_t kernel_h, int64_t kernel_w) {
  const Shape stride = call.Ints("stride", 2), dilation = call.Ints("dilation", 2);
  const Shape padding = call.Ints("padding", 4);
  return {MakeAxis(height, kernel_h, stride[0], dilation[0], padding.first(2)),
          MakeAxis(width, kernel_w, stride[1], dilation[1], padding.last(2))};
}

}  // namespace jax_devops::ops
