#include "ops/parse.h"
#include "ops/parse/batch_axes.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {

void Parse(Call& call, Cross& op) {
  const Buffer out = call.Result("out", 1);
  const Buffer a = call.Operand("a", out.rank()), b = call.Operand("b", out.rank());
  const Dtype dtype = a.dtype;
  RequireKind(a, IsFloat(dtype) || IsComplex(dtype) || (dtype >= Dtype::kI8 && dtype <= Dtype::kU8),
              "a float, a complex, a signed integer or uint8");
  RequireDtype(b, dtype);
  RequireDtype(out, dtype);
  const int axis = call.Axis("axis", out);
  Require(out.dim(axis) == 3, "out must have size 3 on axis ", axis, ", got shape ", out.shape);
  const BatchAxes full = Leading(out, 0, axis);
  op = {dtype,
        a.data,
        b.data,
        out.data,
        MakeBatch<3>({Leading(a, 0, axis), Leading(b, 0, axis), full}, full),
        {BroadcastStride(a, axis, 3), BroadcastStride(b, axis, 3), out.after(axis).count()}};
}

}  // namespace jax_devops::ops
