#include <numeric>
#include <utility>
#include <vector>

#include "core/error.h"
#include "gpu/launch.h"
#include "gpu/launchers/product/correlation.h"
#include "gpu/launchers/product/plan.h"

namespace jax_devops::gpu {
namespace product {
namespace {

// Gives dense strides to these axes, the slowest first.
void Lay(Tensor& tensor, std::initializer_list<AxisName> order) {
  int64_t stride = 1;
  for (auto axis = std::rbegin(order); axis != std::rend(order); ++axis) {
    tensor[*axis].stride = stride;
    stride *= tensor[*axis].size;
  }
}

ConvAxis ConvAxisOf(const ops::WindowAxis& axis) {
  return {axis.input, axis.output, axis.kernel, -axis.pad, axis.stride, axis.dilation};
}

Correlation Describe(const ops::ConvShape& op, Tensor x, Tensor w, Tensor y) {
  Require(op.window.rank < 3, "the GPU kernels take no layout with three spatial axes");
  const auto set_sizes = [&](Tensor& tensor, int64_t outer, int64_t height, int64_t width,
                             int64_t channels) {
    tensor[kOuter].size = outer;
    tensor[kGroup].size = op.groups;
    tensor[kY].size = height;
    tensor[kX].size = width;
    tensor[kChannel].size = channels / op.groups;
  };
  const ops::WindowAxis &down = op.window.h, &across = op.window.w;
  set_sizes(x, op.images, down.input, across.input, op.channels);
  set_sizes(w, op.filters / op.groups, down.kernel, across.kernel, op.channels);
  set_sizes(y, op.images, down.output, across.output, op.filters);
  if (op.channels_last) {
    for (Tensor* image : {&x, &y}) Lay(*image, {kOuter, kY, kX, kGroup, kChannel});
    Lay(w, {kY, kX, kChannel, kGroup, kOuter});
  } else {
    for (Tensor* image : {&x, &y}) Lay(*image, {kOuter, kGroup, kChannel, kY, kX});
    Lay(w, {kGroup, kOuter, kChannel, kY, kX});
  }
  return {x, w, y, ConvAxisOf(down), ConvAxisOf(across), {}, {}};
}

// Groups this narrow would leave a tile mostly empty, though a plan may still ask for one.
bool IsDepthwise(const Correlation& c, const Planner& planner) {
  constexpr int64_t kMostWeights = 8;
  const int64_t weights = c.w[kChannel].size * c.w[kOuter].size;
  const bool asks_for_tiles = planner.forced_path && !planner.Forces(kDepthwise);
  return weights == 0 || (weights <= kMostWeights && !asks_for_tiles);
}

int64_t Pixels(const Tensor& image) { return image[kOuter].size * image[kY].size * image[kX].size; }

// Budgets the partial sums of y, and copies x and w where that allows wide loads.
void PrepareTiles(Correlation& c, int64_t examples, Workspace& workspace, const Stream& stream) {
  BudgetPartials({.dtype = c.x.dtype,
                  .m = examples * Pixels(c.y),
                  .n = c.w[kOuter].size,
                  .k = c.w[kY].size * c.w[kX].size * c.w[kChannel].size,
                  .examples = c.w[kGroup].size},
                 stream);
  RepackInputs(c, workspace, stream);
}

void Outputs(const Correlation& c, bool depthwise, Workspace workspace, const Stream& stream) {
  depthwise ? DepthwiseOutputs(c, stream) : ImplicitOutputs(c, workspace, stream);
}

// The inputs that lie a stride apart are all reached by the same few taps. Their gradient is a
// correlation of dy with those taps alone, so no product is spent on the gaps.
struct Phase {
  int64_t first_input, first_tap, tap_step;
  ConvAxis conv_axis;
};

std::vector<Phase> Phases(const ops::WindowAxis& axis) {
  const int64_t common = std::gcd(axis.stride, axis.dilation), tap_step = axis.stride / common;
  std::vector<Phase> phases;
  for (int64_t tap = 0; tap < Min(axis.kernel, tap_step); ++tap) {
    const int64_t reach = tap * axis.dilation - axis.pad;
    const int64_t input = (reach % axis.stride + axis.stride) % axis.stride;
    if (input >= axis.input) continue;
    phases.push_back({input,
                      tap,
                      tap_step,
                      {.input = axis.output,
                       .output = CeilDiv(axis.input - input, axis.stride),
                       .taps = CeilDiv(axis.kernel - tap, tap_step),
                       .start = (input - reach) / axis.stride,
                       .stride = 1,
                       .dilation = -axis.dilation / common}});
  }
  return phases;
}

void Conv(const ops::Conv& op, const Stream& stream) {
  const auto array = [&](const void* data, int i) { return Tensor(data, op.dtype, op.batch, i); };
  Correlation c = Describe(op, array(op.x, op.kX), array(op.w, op.kW), array(op.y, op.kY));
  Require(!op.ResidualBroadcasts(), "the GPU kernels take no residual that broadcasts");
  c.bias = array(op.bias, op.kBias);
  c.residual = array(op.residual, op.kResidual);
  c.activation = op.activation;
  Workspace workspace(stream);
  const bool depthwise = IsDepthwise(c, stream.planner);
  if (!depthwise) PrepareTiles(c, op.batch.count, workspace, stream);
  Outputs(c, depthwise, workspace, stream);
}

void InputGrad(const ops::ConvInputGrad& op, const Stream& stream) {
  const auto array = [&](const void* data, int i) { return Tensor(data, op.dtype, op.batch, i); };
  Correlation whole = Describe(op, array(op.dx, op.kDx), array(op.w, op.kW), array(op.dy, op.kDy));
  std::swap(whole.x, whole.y);
  std::swap(whole.w[kOuter], whole.w[kChannel]);
  const ops::WindowAxis &h = op.window.h, &w = op.window.w;
  const std::vector<Phase> rows = Phases(h), columns = Phases(w);
  if (std::ssize(rows) < Min(h.stride, h.input) || std::ssize(columns) < Min(w.stride, w.input)) {
    Zero(stream, op.dx,
         op.batch.count * op.images * op.channels * h.input * w.input * SizeOf(op.dtype));
  }
  Workspace workspace(stream);
  const bool depthwise = IsDepthwise(whole, stream.planner);
  if (!depthwise) PrepareTiles(whole, op.batch.count, workspace, stream);
  for (const Phase& row : rows) {
    for (const Phase& column : columns) {
      Correlation c = whole;
      c.down = row.conv_axis;
      c.across = column.conv_axis;
      c.w.Slice(kY, row.first_tap, row.tap_step, c.down.taps);
      c.w.Slice(kX, column.first_tap, column.tap_step, c.across.taps);
      c.y.Slice(kY, row.first_input, h.stride, c.down.output);
      c.y.Slice(kX, column.first_input, w.stride, c.across.output);
      Outputs(c, depthwise, workspace, stream);
    }
  }
}

void WeightGrad(const ops::ConvWeightGrad& op, const Stream& stream) {
  const auto array = [&](const void* data, int i) { return Tensor(data, op.dtype, op.batch, i); };
  const Correlation c =
      Describe(op, array(op.x, op.kX), array(op.dw, op.kDw), array(op.dy, op.kDy));
  if (c.x.empty()) {
    const int64_t weights = op.filters * c.w[kChannel].size * c.down.taps * c.across.taps;
    return Zero(stream, op.dw, op.batch.count * weights * SizeOf(op.dtype));
  }
  const bool depthwise = IsDepthwise(c, stream.planner);
  // A copy for the tiles pads the channels, at most to the 8 of a 16-bit pack.
  const int64_t channels = depthwise ? c.w[kChannel].size : CeilDiv(c.w[kChannel].size, 8) * 8;
  BudgetPartials({.dtype = op.dtype,
                  .m = c.down.taps * c.across.taps * channels,
                  .n = c.w[kOuter].size,
                  .k = Pixels(c.y),
                  .examples = op.batch.count * op.groups},
                 stream);
  if (depthwise) {
    DepthwiseWeights(c, Workspace(stream), stream);
  } else {
    ImplicitWeights(c, Workspace(stream), stream);
  }
}

}  // namespace
}  // namespace product

void Run(const ops::Conv& op, const Stream& stream) { product::Conv(op, stream); }
void Run(const ops::ConvInputGrad& op, const Stream& stream) { product::InputGrad(op, stream); }
void Run(const ops::ConvWeightGrad& op, const Stream& stream) { product::WeightGrad(op, stream); }

}  // namespace jax_devops::gpu
