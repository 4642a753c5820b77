#include "ops/parse.h"
#include "ops/parse/batch_axes.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

// Checks x, w and y against each other, whichever of them is the result.
void ParseShape(Call& call, const Buffer& x, const Buffer& w, const Buffer& y, ConvShape& op) {
  RequireFloat(x);
  RequireDtype(w, x.dtype);
  RequireDtype(y, x.dtype);
  const bool last = call.Flag("channels_last");
  const int64_t images = x.dim(-4), channels = x.dim(last ? -1 : -3),
                filters = w.dim(last ? -1 : -4);
  const int64_t groups = call.Int("groups");
  Require(groups >= 1 && channels % groups == 0 && filters % groups == 0, "groups must divide ",
          channels, " channels and ", filters, " filters, got ", groups);
  Require(w.dim(last ? -2 : -3) == channels / groups, w.name, " must have ", channels / groups,
          " channels per group, got shape ", w.shape);
  const Window window =
      ParseWindow(call, SpatialSizes(x, 2, last), w.last(last ? 4 : 2).first(2));
  RequireOutputs(y, images, filters, window, last);
  op = {.dtype = x.dtype,
        .images = images,
        .channels = channels,
        .filters = filters,
        .groups = groups,
        .window = window,
        .channels_last = last,
        .highest_precision = call.Flag("highest_precision", false)};
}

int64_t ExampleSize(const Buffer& buffer) { return buffer.last(4).count(); }

}  // namespace

void Parse(Call& call, Conv& op) {
  const Buffer x = call.Operand("x", 4), w = call.Operand("w", 4), y = call.Result("y", 4);
  ParseShape(call, x, w, y, op);
  Buffer bias{}, residual{};
  BatchAxes bias_axes, residual_axes;
  if (call.Flag("has_bias")) {
    bias = call.Operand("bias", 1);
    RequireDtype(bias, x.dtype);
    RequireLast(bias, {op.filters});
    bias_axes = Leading(bias, 1);
  }
  if (call.Flag("has_residual")) {
    residual = call.Operand("residual", 4);
    RequireDtype(residual, x.dtype);
    RequireLast(residual, {y.dim(-4), y.dim(-3), y.dim(-2), y.dim(-1)});
    residual_axes = Leading(residual, 4);
  }
  op.x = x.data;
  op.w = w.data;
  op.bias = bias.data;
  op.residual = residual.data;
  op.y = y.data;
  op.activation = ParseActivation(call);
  const BatchAxes full = Leading(y, 4);
  op.batch = MakeBatch<5>({Leading(x, 4), Leading(w, 4), bias_axes, residual_axes, full}, full);
  op.images *=
      FoldInner(op.batch, {ExampleSize(x), 0, 0, op.residual ? ExampleSize(y) : 0, ExampleSize(y)});
}

void Parse(Call& call, ConvInputGrad& op) {
  const Buffer dy = call.Operand("dy", 4), w = call.Operand("w", 4), dx = call.Result("dx", 4);
  ParseShape(call, dx, w, dy, op);
  op.dy = dy.data;
  op.w = w.data;
  op.dx = dx.data;
  const BatchAxes full = Leading(dx, 4);
  op.batch = MakeBatch<3>({Leading(dy, 4), Leading(w, 4), full}, full);
  op.images *= FoldInner(op.batch, {ExampleSize(dy), 0, ExampleSize(dx)});
}

void Parse(Call& call, ConvWeightGrad& op) {
  const Buffer x = call.Operand("x", 4), dy = call.Operand("dy", 4), dw = call.Result("dw", 4);
  ParseShape(call, x, dw, dy, op);
  op.x = x.data;
  op.dy = dy.data;
  op.dw = dw.data;
  const BatchAxes full = Leading(dw, 4);
  op.batch = MakeBatch<3>({Leading(x, 4), Leading(dy, 4), full}, full);
}

}  // namespace jax_devops::ops
