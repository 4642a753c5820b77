#include "ascend/launch.h"
#include "ascend/launch/chunks.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {

void Launch(const ops::Gemm& op, Queue& queue) {
  // CANN rounds a product to its operands' dtype. Only relu can follow that without harm.
  const bool rounds_once = op.alpha == 1 && !op.c && ops::IsExact(op.activation);
  const Dtype dtype = rounds_once ? op.dtype : ComputeType(op.dtype);
  ForEachChunk(op.batch, kMatmulBatchRank, [&](const Chunk<4>& chunk) {
    const auto matrix = [&](int array, const void* data, const Dims& dims, ops::MatrixStrides by) {
      return Convert(queue, chunk.Of(array, data, op.dtype, dims, {by.row, by.column}), dtype);
    };
    const Array out = chunk.Of(op.kOut, op.out, op.dtype, {op.m, op.n}, {op.n, 1});
    Array y;
    if (op.k == 0) {
      y = Bits(queue, dtype, 0);
    } else {
      const Array a = matrix(op.kA, op.a, {op.m, op.k}, op.a_strides);
      const Array b = matrix(op.kB, op.b, {op.k, op.n}, op.b_strides);
      y = Destination(queue, out, dtype, ProductDims(a, b));
      queue.Call(acl::kMatmul, a, b, y, acl::kKeepDtype);
      if (op.alpha != 1) y = Multiply(queue, y, Number(queue, dtype, op.alpha));
    }
    if (op.c) y = Add(queue, y, matrix(op.kC, op.c, {op.m, op.n}, op.c_strides), op.beta);
    StoreActivated(queue, out, y, op.activation);
  });
}

}  // namespace jax_devops::ascend
