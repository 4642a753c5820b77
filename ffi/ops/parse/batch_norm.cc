#include "ops/parse.h"
#include "ops/parse/batch_axes.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {

void Parse(Call& call, BatchNorm& op) {
  const Buffer x = call.Operand("x", 1), scale = call.Operand("scale", 1);
  const Buffer bias = call.Operand("bias", 1), mean = call.Operand("mean", 1);
  const Buffer var = call.Operand("var", 1), y = call.Result("y", x.rank());
  RequireFloat(x);
  RequireDtype(y, x.dtype);
  const int axis = call.Axis("axis", x), example_rank = x.rank() - (scale.rank() - 1);
  Require(-axis <= example_rank, "axis ", axis, " of x ", x.shape, " is a batch axis of scale ",
          scale.shape);
  const Shape example = x.last(example_rank);
  Require(y.last(example_rank) == example, "the shape of y must end in ", example, ", got ",
          y.shape);
  for (const Buffer& vector : {scale, bias, mean, var}) {
    RequireDtype(vector, ComputeType(x.dtype));
    RequireLast(vector, {x.dim(axis)});
  }
  const BatchAxes full = Leading(y, example_rank);
  op = {.dtype = x.dtype,
        .x = x.data,
        .scale = scale.data,
        .bias = bias.data,
        .mean = mean.data,
        .var = var.data,
        .y = y.data,
        .batch = MakeBatch<6>({Leading(x, example_rank), Leading(scale, 1), Leading(bias, 1),
                               Leading(mean, 1), Leading(var, 1), full},
                              full),
        .outer = Shape(example.first(example_rank + axis)).count(),
        .channels = x.dim(axis),
        .inner = x.after(axis).count(),
        .epsilon = call.Float("epsilon")};
  op.outer *= FoldInner(op.batch, {example.count(), 0, 0, 0, 0, example.count()});
}

}  // namespace jax_devops::ops
