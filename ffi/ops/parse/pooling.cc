#include "ops/parse.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

void ParseShape(Call& call, const Buffer& x, const Buffer& y, PoolShape& op) {
  RequireFloat(x);
  RequireDtype(y, x.dtype);
  const bool channels_last = call.Flag("channels_last");
  const int rank = WindowRank(call), first = -rank - 1;
  Require(x.rank() > rank && y.rank() == x.rank(), x.name, " and ", y.name, " must have one rank, ",
          rank + 1, " or more, got shapes ", x.shape, " and ", y.shape);
  const Shape kernel = call.Ints("kernel_size", rank);
  const Window window = ParseWindow(call, SpatialSizes(x, rank, channels_last), kernel);
  Require(window.d.dilation == 1 && window.h.dilation == 1 && window.w.dilation == 1,
          "dilation must be 1");
  Require(kernel.count() <= INT32_MAX, "the window must have fewer than 2^31 taps, got ", kernel);
  const int channel_axis = channels_last ? -1 : first;
  Require(x.before(first) == y.before(first) && x.dim(channel_axis) == y.dim(channel_axis),
          "the leading axes and channels of ", x.name, " ", x.shape, " and ", y.name, " ", y.shape,
          " must be equal");
  const int64_t sizes[] = {window.d.output, window.h.output, window.w.output};
  const Shape outputs = Shape(sizes).last(rank);
  Require(SpatialSizes(y, rank, channels_last) == outputs, y.name, " must have the spatial sizes ",
          outputs, ", got shape ", y.shape);
  op = {x.dtype, channels_last, x.before(first).count(), x.dim(channel_axis), window};
}

void ParseMaximum(Call& call, const Buffer& y, MaxPool& op) {
  const Buffer x = call.Operand("x");
  ParseShape(call, x, y, op);
  op.x = x.data;
  op.y = y.data;
}

int32_t* ParseArgmax(const Buffer& argmax, const Buffer& y) {
  RequireDtype(argmax, Dtype::kI32);
  RequireShape(argmax, y.shape);
  return static_cast<int32_t*>(argmax.data);
}

}  // namespace

void Parse(Call& call, MaxPool& op) { ParseMaximum(call, call.Result("y"), op); }

void Parse(Call& call, MaxPoolArgmax& op) {
  const Buffer y = call.Result("y");
  ParseMaximum(call, y, op);
  op.argmax = ParseArgmax(call.Result("argmax"), y);
}

void Parse(Call& call, MaxPoolGrad& op) {
  const Buffer dy = call.Operand("dy"), dx = call.Result("dx");
  ParseShape(call, dx, dy, op);
  op.dy = dy.data;
  op.argmax = ParseArgmax(call.Operand("argmax"), dy);
  op.dx = dx.data;
}

void Parse(Call& call, AvgPool& op) {
  const Buffer x = call.Operand("x"), y = call.Result("y");
  ParseShape(call, x, y, op);
  op.x = x.data;
  op.y = y.data;
  op.count_padding = call.Flag("count_padding");
}

void Parse(Call& call, AvgPoolGrad& op) {
  const Buffer dy = call.Operand("dy"), dx = call.Result("dx");
  ParseShape(call, dx, dy, op);
  op.dy = dy.data;
  op.dx = dx.data;
  op.count_padding = call.Flag("count_padding");
}

}  // namespace jax_devops::ops
