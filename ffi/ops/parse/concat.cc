#include "ops/parse.h"
#include "ops/parse/batch_axes.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {

void Parse(Call& call, Concat& op) {
  const Buffer out = call.Result("out", 1);
  const int axis = call.Axis("axis", out);
  const size_t count = call.operands.size();
  Require(count > 0, "needs at least one operand");
  auto* parts = call.Allocate<Concat::Part>(count);
  const int64_t inner = out.after(axis).count();
  op = {out.dtype, parts, 0, out.data, out.before(axis).count(), out.dim(axis) * inner};
  int64_t filled = 0;
  for (size_t i = 0; i < count; ++i) {
    const Buffer part = call.Operand("a part", out.rank());
    RequireDtype(part, out.dtype);
    Require(part.after(axis) == out.after(axis), "the shape of part ", i, " must end in ",
            out.after(axis), ", got ", part.shape);
    Require(part.dim(axis) <= out.dim(axis) - filled, "the parts do not fit in out ", out.shape);
    const Batch<1> rows = MakeBatch<1>({Leading(part, -axis)}, Leading(out, -axis));
    if (part.dim(axis) > 0)
      parts[op.part_count++] = {part.data, rows, part.dim(axis) * inner, filled * inner};
    filled += part.dim(axis);
  }
  Require(filled == out.dim(axis), "the parts fill ", filled, " along axis ", axis, " of out ",
          out.shape);
}

}  // namespace jax_devops::ops
