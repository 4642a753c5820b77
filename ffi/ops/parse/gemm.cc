#include "ops/parse.h"
#include "ops/parse/batch_axes.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

// With b shared, many small products are one tall product, which reads b once.
void FoldBatchIntoRows(Gemm& op) {
  if (op.m > 1 && op.a_strides.row != op.k) return;
  const int64_t c_row = op.m == 1 ? InnerStride(op.batch, Gemm::kC) : op.c_strides.row;
  const int64_t folded = FoldInner(op.batch, {op.m * op.k, 0, op.m * c_row, op.m * op.n});
  if (folded == 1) return;
  op.m *= folded;
  op.a_strides = {op.k, 1};
  op.c_strides.row = c_row;
}

}  // namespace

void Parse(Call& call, Gemm& op) {
  const Buffer a = call.Operand("a", 2), b = call.Operand("b", 2), out = call.Result("out", 2);
  RequireFloat(a);
  RequireDtype(b, a.dtype);
  RequireDtype(out, a.dtype);
  const bool trans_a = call.Flag("trans_a"), trans_b = call.Flag("trans_b");
  const int64_t m = a.dim(trans_a ? -1 : -2), k = a.dim(trans_a ? -2 : -1), n = out.dim(-1);
  RequireLast(b, {trans_b ? n : k, trans_b ? k : n});
  RequireLast(out, {m, n});
  op = {.dtype = a.dtype,
        .a = a.data,
        .b = b.data,
        .c = nullptr,
        .out = out.data,
        .batch = {},
        .m = m,
        .n = n,
        .k = k,
        .a_strides = trans_a ? MatrixStrides{1, m} : MatrixStrides{k, 1},
        .b_strides = trans_b ? MatrixStrides{1, k} : MatrixStrides{n, 1},
        .c_strides = {0, 0},
        .alpha = call.Float("alpha"),
        .beta = call.Float("beta"),
        .activation = ParseActivation(call)};

  const BatchAxes full = Leading(out, 2);
  Buffer c{};
  BatchAxes c_axes;
  if (call.Flag("has_c")) {
    c = call.Operand("c", 2);
    RequireDtype(c, a.dtype);
    RequireBatch(Leading(c, 2), full);
    const MatrixStrides strides{BroadcastStride(c, -2, m), BroadcastStride(c, -1, n)};
    if (op.beta != 0) {
      op.c = c.data;
      op.c_strides = strides;
      c_axes = Leading(c, 2);
    }
  }
  op.batch = MakeBatch<4>({Leading(a, 2), Leading(b, 2), c_axes, full}, full);
  FoldBatchIntoRows(op);
}

}  // namespace jax_devops::ops
