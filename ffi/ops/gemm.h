#pragma once

#include "core/batch.h"
#include "core/dtype.h"
#include "ops/activation.h"

namespace jax_devops::ops {

// Element [i, j] lies at i * row + j * column.
struct MatrixStrides {
  int64_t row, column;
};

// (a, b[, c][, residual]) -> (out), all [batch..., rows, columns] of one rank; batch axes, c and
// residual broadcast. Attributes: alpha, beta, trans_a, trans_b, activation, has_c, and optionally
// has_residual.
// out = activation(alpha * a @ b + beta * c + residual), with a dense [m, n] result per example. A
// batch axis along which b is shared has already been folded into m where the strides allow it.
struct Gemm {
  enum { kA, kB, kC, kOut, kResidual, kArrays };
  Dtype dtype;    // Of all but b.
  Dtype b_dtype;  // The same, or a 16-bit float beside float32.
  const void* a;
  const void* b;
  const void* c;         // Null if absent, or if beta is 0.
  const void* residual;  // Null if absent.
  void* out;
  Batch<kArrays> batch;
  int64_t m, n, k;          // k may be 0.
  MatrixStrides a_strides;  // Of [m, k]: (k, 1), or (1, m) if transposed.
  MatrixStrides b_strides;  // Of [k, n]: (n, 1), or (1, k) if transposed.
  // Of [m, n]: 0 where they broadcast, and column is 0 or 1.
  MatrixStrides c_strides, residual_strides;
  double alpha, beta;
  Activation activation;
};

}  // namespace jax_devops::ops
