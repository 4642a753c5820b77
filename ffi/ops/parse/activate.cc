#include "ops/parse.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

// Returns x.
Buffer ParseActivate(Call& call, Activate& op) {
  const Buffer x = call.Operand("x"), y = call.Result("y");
  RequireFloat(x);
  RequireDtype(y, x.dtype);
  RequireShape(y, x.shape);
  op = {{x.dtype, x.data, y.data, x.shape.count()}, ParseActivation(call)};
  Require(op.activation != Activation::kNone, "activation must not be none");
  return x;
}

}  // namespace

void Parse(Call& call, Activate& op) { ParseActivate(call, op); }

void Parse(Call& call, ActivateGrad& op) {
  const Buffer x = ParseActivate(call, op), dy = call.Operand("dy");
  RequireDtype(dy, x.dtype);
  RequireShape(dy, x.shape);
  op.dy = dy.data;
}

}  // namespace jax_devops::ops
