#include "ops/parse.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

void ParseShape(Call& call, const Buffer& x, AxisShape& op) {
  RequireFloat(x);
  const int axis = call.Axis("axis", x);
  op = {x.dtype, x.before(axis).count(), x.dim(axis), x.after(axis).count()};
}

}  // namespace

void Parse(Call& call, Softmax& op) {
  const Buffer x = call.Operand("x", 1), y = call.Result("y");
  ParseShape(call, x, op);
  RequireLike(y, x);
  op.x = x.data;
  op.y = y.data;
}

void Parse(Call& call, SoftmaxGrad& op) {
  const Buffer y = call.Operand("y", 1), dy = call.Operand("dy"), dx = call.Result("dx");
  ParseShape(call, y, op);
  RequireLike(dy, y);
  RequireLike(dx, y);
  op.y = y.data;
  op.dy = dy.data;
  op.dx = dx.data;
}

}  // namespace jax_devops::ops
