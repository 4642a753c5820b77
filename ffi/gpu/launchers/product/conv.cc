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
  const auto set_sizes = [&](Tensor& tensor, int64_t outer, int64_t ops::WindowAxis::* size,
                             int64_t channels) {
    tensor[kOuter].size = outer;
    tensor[kGroup].size = op.groups;
    tensor[kZ].size = op.window.d.*size;
    tensor[kY].size = op.window.h.*size;
    tensor[kX].size = op.window.w.*size;
    tensor[kChannel].size = channels / op.groups;
  };
  set_sizes(x, op.images, &ops::WindowAxis::input, op.channels);
  set_sizes(w, op.filters / op.groups, &ops::WindowAxis::kernel, op.channels);
  set_sizes(y, op.images, &ops::WindowAxis::output, op.filters);
  if (op.channels_last) {
    for (Tensor* image : {&x, &y}) Lay(*image, {kOuter, kZ, kY, kX, kGroup, kChannel});
    Lay(w, {kZ, kY, kX, kChannel, kGroup, kOuter});
  } else {
    for (Tensor* image : {&x, &y}) Lay(*image, {kOuter, kGroup, kChannel, kZ, kY, kX});
    Lay(w, {kGroup, kOuter, kChannel, kZ, kY, kX});
  }
  return {x,  w, y, ConvAxisOf(op.window.d), ConvAxisOf(op.window.h), ConvAxisOf(op.window.w),
          {}, {}};
}

// Groups this narrow would leave a tile mostly empty, though a plan may still ask for one.
bool IsDepthwise(const Correlation& c, const Planner& planner) {
  constexpr int64_t kMostWeights = 8;
  const int64_t weights = c.w[kChannel].size * c.w[kOuter].size;
  const bool asks_for_tiles = planner.forced_path && !planner.Forces(kDepthwise);
  return weights == 0 || (weights <= kMostWeights && !asks_for_tiles);
}

// Budgets the partial sums of y, and copies x and w where that allows wide loads.
void PrepareTiles(Correlation& c, int64_t examples, Workspace& workspace, const Stream& stream) {
  BudgetPartials({.dtype = c.x.dtype,
                  .m = examples * c.pixels(),
                  .n = c.w[kOuter].size,
                  .k = c.taps() * c.w[kChannel].size,
                  .examples = c.w[kGroup].size},
                 stream);
  RepackInputs(c, workspace, stream);
}

void Outputs(const Correlation& c, bool depthwise, Workspace workspace, const Stream& stream) {
  if (!depthwise) return ImplicitOutputs(c, workspace, stream);
  ChooseDepthwise(/*preferred_splits=*/1, /*most_splits=*/1, stream);
  DepthwiseOutputs(c, stream);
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
  c.bias = array(op.bias, op.kBias);
  c.residual = array(op.residual, op.kResidual);
  const ops::ImageStrides& s = op.residual_strides;
  for (const auto& [axis, stride] : {std::pair{kOuter, s.image},
                                     {kGroup, s.channel * c.y[kChannel].size},
                                     {kChannel, s.channel},
                                     {kZ, s.d},
                                     {kY, s.h},
                                     {kX, s.w}}) {
    c.residual[axis] = {c.y[axis].size, stride};
  }
  c.activation = op.activation;
  Workspace workspace(stream);
  const bool depthwise = IsDepthwise(c, stream.planner);
  if (!depthwise) PrepareTiles(c, op.batch.count, workspace, stream);
  Outputs(c, depthwise, workspace, stream);
}

// Writes what y holds where no tap reaches, which without a bias is 0 under every activation.
void Fill(Correlation c, int64_t examples, const Stream& stream) {
  if (!c.bias.data) {
    const int64_t count = examples * c.pixels() * c.y[kGroup].size * c.y[kChannel].size;
    return Zero(stream, const_cast<void*>(c.y.data), count * SizeOf(c.y.dtype));
  }
  const auto without_taps = [&](AxisName axis) { return ConvAxis{1, c.y[axis].size, 0, 0, 0, 0}; };
  c.deep = without_taps(kZ);
  c.down = without_taps(kY);
  c.across = without_taps(kX);
  DepthwiseOutputs(c, stream);
}

// Given the correlation that is transposed, with its x sought.
void Transposed(Correlation whole, const ops::Window& window, int64_t examples,
                const Stream& stream) {
  std::swap(whole.x, whole.y);
  std::swap(whole.w[kOuter], whole.w[kChannel]);
  const std::vector<Phase> frames = Phases(window.d), rows = Phases(window.h),
                           columns = Phases(window.w);
  const auto cover = [](const std::vector<Phase>& phases, const ops::WindowAxis& axis) {
    return std::ssize(phases) == Min(axis.stride, axis.input);
  };
  if (!cover(frames, window.d) || !cover(rows, window.h) || !cover(columns, window.w)) {
    Fill(whole, examples, stream);
  }
  Workspace workspace(stream);
  const bool depthwise = IsDepthwise(whole, stream.planner);
  if (!depthwise) PrepareTiles(whole, examples, workspace, stream);
  for (const Phase& frame : frames) {
    for (const Phase& row : rows) {
      for (const Phase& column : columns) {
        Correlation c = whole;
        const auto select = [&](AxisName axis, const Phase& phase, int64_t stride) {
          c.w.Slice(axis, phase.first_tap, phase.tap_step, phase.conv_axis.taps);
          c.y.Slice(axis, phase.first_input, stride, phase.conv_axis.output);
          return phase.conv_axis;
        };
        c.deep = select(kZ, frame, window.d.stride);
        c.down = select(kY, row, window.h.stride);
        c.across = select(kX, column, window.w.stride);
        Outputs(c, depthwise, workspace, stream);
      }
    }
  }
}

void Transpose(const ops::ConvTranspose& op, const Stream& stream) {
  Require(!op.mirrored, "only the CPU takes mirrored weights");
  const auto array = [&](const void* data, int i) { return Tensor(data, op.dtype, op.batch, i); };
  Correlation c = Describe(op, array(op.y, op.kY), array(op.w, op.kW), array(op.x, op.kX));
  c.bias = array(op.bias, op.kBias);
  c.activation = op.activation;
  Transposed(c, op.window, op.batch.count, stream);
}

void InputGrad(const ops::ConvInputGrad& op, const Stream& stream) {
  const auto array = [&](const void* data, int i) { return Tensor(data, op.dtype, op.batch, i); };
  Transposed(Describe(op, array(op.dx, op.kDx), array(op.w, op.kW), array(op.dy, op.kDy)),
             op.window, op.batch.count, stream);
}

void WeightGrad(const ops::ConvWeightGrad& op, const Stream& stream) {
  const auto array = [&](const void* data, int i) { return Tensor(data, op.dtype, op.batch, i); };
  const Correlation c =
      Describe(op, array(op.x, op.kX), array(op.dw, op.kDw), array(op.dy, op.kDy));
  if (c.x.empty()) {
    const int64_t weights = op.filters * c.w[kChannel].size * c.taps();
    return Zero(stream, op.dw, op.batch.count * weights * SizeOf(op.dtype));
  }
  const bool depthwise = IsDepthwise(c, stream.planner);
  // A copy for the tiles pads the channels, at most to the 8 of a 16-bit pack.
  const int64_t channels = depthwise ? c.w[kChannel].size : CeilDiv(c.w[kChannel].size, 8) * 8;
  BudgetPartials({.dtype = op.dtype,
                  .m = c.taps() * channels,
                  .n = c.w[kOuter].size,
                  .k = c.pixels(),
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
void Run(const ops::ConvTranspose& op, const Stream& stream) { product::Transpose(op, stream); }
void Run(const ops::ConvInputGrad& op, const Stream& stream) { product::InputGrad(op, stream); }
void Run(const ops::ConvWeightGrad& op, const Stream& stream) { product::WeightGrad(op, stream); }

}  // namespace jax_devops::gpu
