#include "ops/parse.h"
#include "ops/parse/checks.h"
#include "ops/parse/product.h"

namespace jax_devops::ops {
namespace {

// With b shared, many small products are one tall product, which reads b once.
void FoldBatchIntoRows(Gemm& op) {
  if (op.m > 1 && op.a_strides.row != op.k) return;
  const auto row_of = [&](int array, MatrixStrides strides) {
    return op.m == 1 ? InnerStride(op.batch, array) : strides.row;
  };
  const int64_t c_row = row_of(Gemm::kC, op.c_strides);
  const int64_t residual_row = row_of(Gemm::kResidual, op.residual_strides);
  const int64_t folded =
      FoldInner(op.batch, {op.m * op.k, 0, op.m * c_row, op.m * op.n, op.m * residual_row});
  if (folded == 1) return;
  op.m *= folded;
  op.a_strides = {op.k, 1};
  op.c_strides.row = c_row;
  op.residual_strides.row = residual_row;
}

// Checks a term that is added to the product.
MatrixStrides AddendStrides(const Buffer& addend, const Buffer& out) {
  RequireDtype(addend, out.dtype);
  RequireBatch(Leading(addend, 2), Leading(out, 2));
  return {BroadcastStride(addend, -2, out.dim(-2)), BroadcastStride(addend, -1, out.dim(-1))};
}

}  // namespace

void Parse(Call& call, Gemm& op) {
  const Buffer a = call.Operand("a", 2), b = call.Operand("b", 2), out = call.Result("out", 2);
  RequireFloat(a);
  const bool narrow_b = a.dtype == Dtype::kF32 && IsFloat(b.dtype) && SizeOf(b.dtype) == 2;
  if (!narrow_b) RequireDtype(b, a.dtype);
  RequireDtype(out, a.dtype);
  const bool trans_a = call.Flag("trans_a"), trans_b = call.Flag("trans_b");
  const int64_t m = a.dim(trans_a ? -1 : -2), k = a.dim(trans_a ? -2 : -1), n = out.dim(-1);
  RequireLast(b, {trans_b ? n : k, trans_b ? k : n});
  RequireLast(out, {m, n});
  op = {.dtype = a.dtype,
        .b_dtype = b.dtype,
        .a = a.data,
        .b = b.data,
        .c = nullptr,
        .residual = nullptr,
        .out = out.data,
        .batch = {},
        .m = m,
        .n = n,
        .k = k,
        .a_strides = trans_a ? MatrixStrides{1, m} : MatrixStrides{k, 1},
        .b_strides = trans_b ? MatrixStrides{1, k} : MatrixStrides{n, 1},
        .c_strides = {0, 0},
        .residual_strides = {0, 0},
        .alpha = 1,
        .beta = 1,
        .activation = Activation::kNone};
  ParseEpilogueAndBatch(call, Leading(a, 2), Leading(b, 2), out, op);
}

void ParseEpilogueAndBatch(Call& call, const BatchAxes& a, const BatchAxes& b, const Buffer& out,
                           Gemm& op) {
  op.alpha = call.Float("alpha");
  op.beta = call.Float("beta");
  op.activation = ParseActivation(call);
  const BatchAxes full = Leading(out, 2);
  Buffer c{}, residual{};
  BatchAxes c_axes, residual_axes;
  if (call.Flag("has_c")) {
    c = call.Operand("c", 2);
    const MatrixStrides strides = AddendStrides(c, out);
    if (op.beta != 0) {
      op.c = c.data;
      op.c_strides = strides;
      c_axes = Leading(c, 2);
    }
  }
  if (call.Flag("has_residual", false)) {
    residual = call.Operand("residual", 2);
    op.residual = residual.data;
    op.residual_strides = AddendStrides(residual, out);
    residual_axes = Leading(residual, 2);
  }
  op.batch = MakeBatch<Gemm::kArrays>({a, b, c_axes, full, residual_axes}, full);
  FoldBatchIntoRows(op);
}

}  // namespace jax_devops::ops
