#include "ops/parse/checks.h"

#include <algorithm>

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

void RequireEnding(const Buffer& buffer, Shape last) {
  Require(buffer.shape.size() >= last.size() && buffer.last(static_cast<int>(last.size())) == last,
          "the shape of ", buffer.name, " must end in ", last, ", got ", buffer.shape);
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
  RequireEnding(buffer, Shape(sizes.begin(), sizes.size()));
}

int64_t BroadcastStride(const Buffer& buffer, int axis, int64_t size) {
  Require(buffer.dim(axis) == size || buffer.dim(axis) == 1, "axis ", axis, " of ", buffer.name,
          " must have size ", size, " or 1, got shape ", buffer.shape);
  return buffer.dim(axis) == 1 ? 0 : buffer.after(axis).count();
}

Activation ParseActivation(Call& call) { return call.Enum("activation", Activation::kGeluExact); }

int WindowRank(const Call& call) {
  for (const Attribute& attribute : call.attributes) {
    const auto* values = std::get_if<std::span<const int64_t>>(&attribute.value);
    if (attribute.name != "stride" || !values) continue;
    Require(values->size() >= 1 && values->size() <= 3,
            "attribute stride must hold 1 to 3 values, got ", Shape(*values));
    return static_cast<int>(values->size());
  }
  return 2;  // ParseWindow then says what is wrong with the attribute.
}

Window ParseWindow(Call& call, Shape image, Shape kernel) {
  const size_t rank = image.size();
  const Shape stride = call.Ints("stride", rank), dilation = call.Ints("dilation", rank);
  const Shape padding = call.Ints("padding", 2 * rank);
  WindowAxis axes[] = {kUnitAxis, kUnitAxis, kUnitAxis};
  for (size_t i = 0; i < rank; ++i) {
    axes[3 - rank + i] =
        MakeAxis(image[i], kernel[i], stride[i], dilation[i], padding.subspan(2 * i, 2));
  }
  return {.h = axes[1], .w = axes[2], .d = axes[0], .rank = static_cast<int>(rank)};
}

Shape SpatialSizes(const Buffer& images, int rank, bool channels_last) {
  return images.last(rank + channels_last).first(rank);
}

void RequireOutputs(const Buffer& y, int64_t images, int64_t channels, const Window& window,
                    bool channels_last) {
  const int64_t outputs[] = {window.d.output, window.h.output, window.w.output};
  int64_t sizes[5] = {images, channels};
  std::copy_n(outputs + 3 - window.rank, window.rank, sizes + (channels_last ? 1 : 2));
  if (channels_last) sizes[window.rank + 1] = channels;
  RequireEnding(y, Shape(sizes).first(window.rank + 2));
}

}  // namespace jax_devops::ops
