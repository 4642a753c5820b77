#include <algorithm>

#include "ascend/launch.h"
#include "ascend/launch/chunks.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

// CANN multiplies operands of one dtype, so a narrower b is widened a block of columns at a time.
void Matmul(Queue& queue, const Array& a, const Array& b, const Array& y) {
  constexpr int64_t kMostWidened = 1 << 22;  // Elements: 16 MiB, enough to dwarf a launch.
  constexpr int64_t kFragment = 16;          // The columns that the matrix unit takes at once.
  const int64_t n = b.dim(-1), fitting = kMostWidened / (Product(b.dims) / n);
  const int64_t width =
      b.dtype == a.dtype ? n : std::max<int64_t>(fitting / kFragment, 1) * kFragment;
  for (int64_t j = 0; j < n; j += width) {
    const int64_t columns = std::min(width, n - j);
    const Array to = y.Slice(-1, j, columns);
    const Array part = columns == n ? y : queue.Empty(y.dtype, to.dims);
    queue.Call(acl::kMatmul, a, Convert(queue, b.Slice(-1, j, columns), a.dtype), part,
               acl::kKeepDtype);
    Store(queue, to, part);
  }
}

}  // namespace

void Launch(const ops::Gemm& op, Queue& queue) {
  // CANN rounds a product to its operands' dtype. Only relu can follow that without harm.
  const bool rounds_once = op.alpha == 1 && !op.c && !op.residual && ops::IsExact(op.activation);
  const Dtype dtype = rounds_once ? op.dtype : ComputeType(op.dtype);
  ForEachChunk(op.batch, kMatmulBatchRank, [&](const Chunk<ops::Gemm::kArrays>& chunk) {
    const auto matrix = [&](int array, const void* data, const Dims& dims, ops::MatrixStrides by) {
      return Convert(queue, chunk.Of(array, data, op.dtype, dims, {by.row, by.column}), dtype);
    };
    const Array out = chunk.Of(op.kOut, op.out, op.dtype, {op.m, op.n}, {op.n, 1});
    Array y;
    if (op.k == 0) {
      y = Bits(queue, dtype, 0);
    } else {
      const Array a = matrix(op.kA, op.a, {op.m, op.k}, op.a_strides);
      const Array b =
          chunk.Of(op.kB, op.b, op.b_dtype, {op.k, op.n}, {op.b_strides.row, op.b_strides.column});
      y = Destination(queue, out, dtype, ProductDims(a, b));
      Matmul(queue, a, b, y);
      if (op.alpha != 1) y = Multiply(queue, y, Number(queue, dtype, op.alpha));
    }
    if (op.c) y = Add(queue, y, matrix(op.kC, op.c, {op.m, op.n}, op.c_strides), op.beta);
    if (op.residual) {
      y = Add(queue, y, matrix(op.kResidual, op.residual, {op.m, op.n}, op.residual_strides));
    }
    StoreActivated(queue, out, y, op.activation);
  });
}

}  // namespace jax_devops::ascend
