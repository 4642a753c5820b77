#include <utility>

#include "gpu/launch.h"
#include "gpu/launchers/product/plan.h"

namespace jax_devops::gpu {
namespace product {
namespace {

// An unaligned operand is worth copying if it is multiplied by at least this many rows or columns,
// and has at least this many elements.
constexpr int64_t kRepackReuse = 128, kRepackElements = 1 << 14;

// A's rows or B's columns. The contiguous axis is the tensor's kChannel, and the other its kOuter.
struct Operand {
  Tensor tensor;
  Major major;
  int64_t size;
};

Operand MakeOperand(Tensor tensor, Axis outer, Axis terms) {
  const bool by_depth = terms.stride == 1;
  tensor[kChannel] = by_depth ? terms : outer;
  tensor[kOuter] = by_depth ? outer : terms;
  return {tensor, by_depth ? Major::kDepth : Major::kOuter, outer.size};
}

void Align(Tensor& tensor, int64_t reuse, Workspace& workspace, const Stream& stream) {
  if (tensor.IsPacked(kChannel) || tensor.dtype == Dtype::kF64 || reuse < kRepackReuse) return;
  if (tensor[kChannel].size * tensor[kOuter].size < kRepackElements) return;
  if (RepackedBytes(tensor) <= workspace.bytes()) tensor = Repack(tensor, workspace, stream);
}

Tiling TilingFor(const Problem& problem, bool aligned, const Workspace& workspace,
                 const Stream& stream) {
  const auto choose = [&](std::initializer_list<TileKind> kinds) {
    return ChooseTiling(problem, kinds, /*may_transpose=*/true, workspace, stream);
  };
  if (problem.dtype == Dtype::kF64) return choose({TileKind::kPlain});
  if (!aligned) return choose({TileKind::kSmall, TileKind::kSkinny});
  return choose({TileKind::kLarge, TileKind::kSmall, TileKind::kSkinny});
}

void Gemm(const ops::Gemm& op, const Stream& stream) {
  Operand a = MakeOperand({op.a, op.dtype, op.batch, ops::Gemm::kA}, {op.m, op.a_strides.row},
                          {op.k, op.a_strides.column});
  Operand b = MakeOperand({op.b, op.dtype, op.batch, ops::Gemm::kB}, {op.n, op.b_strides.column},
                          {op.k, op.b_strides.row});
  // In these two, kOuter has the product's rows and kChannel its columns.
  Tensor c(op.c, op.dtype, op.batch, ops::Gemm::kC),
      out(op.out, op.dtype, op.batch, ops::Gemm::kOut);
  c[kOuter] = {op.m, op.c_strides.row};
  c[kChannel] = {op.n, op.c_strides.column};
  out[kOuter] = {op.m, op.n};
  out[kChannel] = {op.n, 1};

  Workspace workspace(stream);
  Align(a.tensor, op.n, workspace, stream);
  Align(b.tensor, op.m, workspace, stream);
  const bool aligned = a.tensor.IsPacked(kChannel) && b.tensor.IsPacked(kChannel);
  const bool packed = out.IsPacked(kChannel) && (op.c_strides.column == 0 || c.IsPacked(kChannel));

  const Problem problem{.dtype = op.dtype,
                        .m = op.m,
                        .n = op.n,
                        .k = op.k,
                        .examples = op.batch.count,
                        .rows_fastest = op.n == 1};
  BudgetPartials(problem, stream);
  const Tiling tiling = TilingFor(problem, aligned, workspace, stream);
  if (tiling.transposed) {
    std::swap(a, b);
    std::swap(c[kOuter], c[kChannel]);
    std::swap(out[kOuter], out[kChannel]);
  }

  StridedProduct p{};
  p.a = a.tensor.data;
  p.b = b.tensor.data;
  p.m = a.size;
  p.n = b.size;
  p.k = op.k;
  p.a_major = a.major;
  p.b_major = b.major;
  p.a_stride = a.tensor[kOuter].stride;
  p.b_stride = b.tensor[kOuter].stride;
  p.a_aligned = a.tensor.IsPacked(kChannel);
  p.b_aligned = b.tensor.IsPacked(kChannel);
  p.out.data = op.out;
  p.out.c = op.c;
  p.out.c_row = c[kOuter].stride;
  p.out.c_column = c[kChannel].stride;
  p.out.alpha = op.alpha;
  p.out.beta = op.beta;
  p.out.activation = op.activation;
  p.out.linear_rows = true;
  p.out.rows_fastest = tiling.transposed || op.n == 1;
  p.out.packed = packed;
  p.out.row_steps.last = out[kOuter].stride;
  p.out.column_stride = out[kChannel].stride;
  AddBatch(p.batch, a.tensor, b.tensor, c, Tensor(), out);
  LaunchProduct("gemm", p, op.dtype, tiling, workspace, stream);
}

}  // namespace
}  // namespace product

void Run(const ops::Gemm& op, const Stream& stream) { product::Gemm(op, stream); }

}  // namespace jax_devops::gpu
