#include "ops/parse.h"
#include "ops/parse/batch_axes.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {

void Parse(Call& call, RmsNorm& op) {
  const bool has_scale = call.operands.size() > 1;
  const Buffer x = call.Operand("x", 1), scale = has_scale ? call.Operand("scale", 1) : Buffer{};
  const Buffer y = call.Result("y", x.rank());
  RequireFloat(x);
  RequireDtype(y, x.dtype);
  const int axis = call.Axis("axis", x), rank = x.rank() - (has_scale ? scale.rank() - 1 : 0);
  Require(-axis <= rank, "axis ", axis, " of x ", x.shape, " is a batch axis of scale ",
          scale.shape);
  const Shape example = x.last(rank);
  Require(y.last(rank) == example, "the shape of y must end in ", example, ", got ", y.shape);
  if (has_scale) {
    RequireDtype(scale, ComputeType(x.dtype));
    RequireLast(scale, {x.dim(axis)});
  }
  const BatchAxes full = Leading(y, rank);
  op.batch =
      MakeBatch<3>({Leading(x, rank), has_scale ? Leading(scale, 1) : BatchAxes{}, full}, full);
  op.dtype = x.dtype;
  op.outer = Shape(example.first(rank + axis)).count() *
             FoldInner(op.batch, {example.count(), 0, example.count()});
  op.length = x.dim(axis);
  op.inner = x.after(axis).count();
  op.x = x.data;
  op.scale = scale.data;
  op.y = y.data;
  op.epsilon = call.Float("epsilon");
}

}  // namespace jax_devops::ops
