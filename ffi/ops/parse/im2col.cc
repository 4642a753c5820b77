#include "ops/parse.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

void ParseShape(Call& call, const Buffer& x, const Buffer& columns, ColumnsShape& op) {
  RequireDtype(columns, x.dtype);
  const Shape kernel = call.Ints("kernel_size", 2);
  const Window window = ParseWindow(call, x.last(2), kernel);
  const int64_t rows[] = {x.dim(-3), kernel[0], kernel[1]};
  const int64_t positions[] = {window.h.output, window.w.output};
  RequireLast(columns, {Shape(rows).count(), Shape(positions).count()});
  Require(x.before(-3) == columns.before(-2), "the leading axes of x ", x.shape, " and columns ",
          columns.shape, " must be equal");
  op = {x.dtype, x.before(-3).count(), x.dim(-3), window};
}

}  // namespace

void Parse(Call& call, Im2col& op) {
  const Buffer x = call.Operand("x", 3), columns = call.Result("columns", 2);
  ParseShape(call, x, columns, op);
  op.x = x.data;
  op.columns = columns.data;
}

void Parse(Call& call, Col2im& op) {
  const Buffer columns = call.Operand("columns", 2), x = call.Result("x", 3);
  RequireFloat(columns);
  ParseShape(call, x, columns, op);
  op.columns = columns.data;
  op.x = x.data;
}

}  // namespace jax_devops::ops
