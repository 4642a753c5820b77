#include "ops/parse.h"
#include "ops/parse/batch_axes.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

// The axes of one example of x, w or y.
int CoreRank(const Call& call) { return WindowRank(call) + 2; }

// Checks x, w and y against each other, whichever of them is the result.
void ParseShape(Call& call, const Buffer& x, const Buffer& w, const Buffer& y, ConvShape& op,
                bool mirrored = false) {
  RequireFloat(x);
  RequireDtype(w, x.dtype);
  RequireDtype(y, x.dtype);
  const bool last = call.Flag("channels_last");
  const int core = CoreRank(call), rank = core - 2;
  const int64_t images = x.dim(-core), channels = x.dim(last ? -1 : 1 - core);
  const int64_t w_filters = w.dim(last ? -1 : -core);
  const int64_t filters = mirrored ? y.dim(last ? -1 : 1 - core) : w_filters;
  Require(!mirrored || w_filters == channels, w.name, " must have ", channels,
          " filters, got shape ", w.shape);
  const int64_t groups = call.Int("groups");
  Require(groups >= 1 && channels % groups == 0 && filters % groups == 0, "groups must divide ",
          channels, " channels and ", filters, " filters, got ", groups);
  const int64_t per_group = (mirrored ? filters : channels) / groups;
  Require(w.dim(last ? -2 : 1 - core) == per_group, w.name, " must have ", per_group,
          " channels per group, got shape ", w.shape);
  const Window window =
      ParseWindow(call, SpatialSizes(x, rank, last), w.last(last ? core : rank).first(rank));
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

// Takes the next operand as `bias`, if the call has one.
BatchAxes ParseBias(Call& call, Dtype dtype, int64_t size, Buffer& bias) {
  if (!call.Flag("has_bias")) return {};
  bias = call.Operand("bias", 1);
  RequireDtype(bias, dtype);
  RequireLast(bias, {size});
  return Leading(bias, 1);
}

// Checks that `residual` broadcasts to y. An axis on which y too has size 1 keeps its dense stride.
ImageStrides ResidualStrides(const Buffer& residual, const Buffer& y, const ConvShape& op) {
  const int rank = op.window.rank, core = rank + 2;
  const auto stride = [&](int axis) {
    const int64_t checked = BroadcastStride(residual, axis, y.dim(axis));
    return y.dim(axis) == 1 ? residual.after(axis).count() : checked;
  };
  const auto spatial = [&](int from_end) {
    return from_end <= rank ? stride(-from_end - op.channels_last) : 0;
  };
  return {stride(-core), stride(op.channels_last ? -1 : 1 - core), spatial(3), spatial(2),
          spatial(1)};
}

}  // namespace

void Parse(Call& call, Conv& op) {
  const int core = CoreRank(call);
  const Buffer x = call.Operand("x", core), w = call.Operand("w", core), y = call.Result("y", core);
  ParseShape(call, x, w, y, op);
  Buffer bias{}, residual{};
  const BatchAxes bias_axes = ParseBias(call, x.dtype, op.filters, bias);
  BatchAxes residual_axes;
  op.residual_strides = {};
  if (call.Flag("has_residual")) {
    residual = call.Operand("residual", core);
    RequireDtype(residual, x.dtype);
    op.residual_strides = ResidualStrides(residual, y, op);
    residual_axes = Leading(residual, core);
  }
  op.x = x.data;
  op.w = w.data;
  op.bias = bias.data;
  op.residual = residual.data;
  op.y = y.data;
  op.activation = ParseActivation(call);
  const BatchAxes full = Leading(y, core);
  op.batch =
      MakeBatch<5>({Leading(x, core), Leading(w, core), bias_axes, residual_axes, full}, full);
  int64_t& next_image = op.residual_strides.image;
  if (op.images == 1 && InnerStride(op.batch, Conv::kResidual) == 0) next_image = 0;
  op.images *= FoldInner(
      op.batch, {x.last(core).count(), 0, 0, op.images * next_image, y.last(core).count()});
}

void Parse(Call& call, ConvTranspose& op) {
  const int core = CoreRank(call);
  const Buffer x = call.Operand("x", core), w = call.Operand("w", core), y = call.Result("y", core);
  op.mirrored = call.Flag("mirrored", false);
  ParseShape(call, y, w, x, op, op.mirrored);
  Buffer bias{};
  const BatchAxes bias_axes = ParseBias(call, x.dtype, op.channels, bias);
  op.x = x.data;
  op.w = w.data;
  op.bias = bias.data;
  op.y = y.data;
  op.activation = ParseActivation(call);
  const BatchAxes full = Leading(y, core);
  op.batch = MakeBatch<4>({Leading(x, core), Leading(w, core), bias_axes, full}, full);
  op.images *= FoldInner(op.batch, {x.last(core).count(), 0, 0, y.last(core).count()});
}

void Parse(Call& call, ConvInputGrad& op) {
  const int core = CoreRank(call);
  const Buffer dy = call.Operand("dy", core), w = call.Operand("w", core);
  const Buffer dx = call.Result("dx", core);
  ParseShape(call, dx, w, dy, op);
  op.dy = dy.data;
  op.w = w.data;
  op.dx = dx.data;
  const BatchAxes full = Leading(dx, core);
  op.batch = MakeBatch<3>({Leading(dy, core), Leading(w, core), full}, full);
  op.images *= FoldInner(op.batch, {dy.last(core).count(), 0, dx.last(core).count()});
}

void Parse(Call& call, ConvWeightGrad& op) {
  const int core = CoreRank(call);
  const Buffer x = call.Operand("x", core), dy = call.Operand("dy", core);
  const Buffer dw = call.Result("dw", core);
  ParseShape(call, x, dw, dy, op);
  op.x = x.data;
  op.dy = dy.data;
  op.dw = dw.data;
  const BatchAxes full = Leading(dw, core);
  op.batch = MakeBatch<3>({Leading(x, core), Leading(dy, core), full}, full);
}

}  // namespace jax_devops::ops
