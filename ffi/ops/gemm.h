#pragma once

#include "core/batch.h"
#include "core/dtype.h"
#include "ops/activation.h"

namespace jax_devops::ops {

// Element [i, j] lies at i * row + j * column.
struct MatrixStrides {
  int64_t row, column;
};

// (a, b[, c]) -> (out), all [batch..., rows, columns] of one rank; batch axes and c broadcast.
// Attributes: alpha, beta, trans_a, trans_b, activation, has_c.
// out = activation(alpha * a @ b + beta * c), with a dense [m, n] result per example. A batch axis
// along which b is shared has already been folded into m where the strides allow it.
struct Gemm {
  enum { kA, kB, kC, kOut };
  Dtype dtype;
  const void* a;
  const void* b;
  const void* c;  // Null if absent, or if beta is 0.
  void* out;
  Batch<4> batch;
  int64_t m, n, k;          // k may be 0.
  MatrixStrides a_strides;  // Of [m, k]: (k, 1), or (1, m) if transposed.
  MatrixStrides b_strides;  // Of [k, n]: (n, 1), or (1, k) if transposed.
  MatrixStrides c_strides;  // Of [m, n]: 0 where c broadcasts, and column is 0 or 1.
  double alpha, beta;
  Activation activation;
};

}  // namespace jax_devops::ops
