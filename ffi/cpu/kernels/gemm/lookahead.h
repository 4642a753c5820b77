#pragma once

#include "cpu/kernels/gemm/matrix.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {

// Fetches a matrix into L2 a few lines at a time, between the tiles of the work that comes before
// its use. Blocks are made of short runs, on which the hardware's own prefetch starts too late.
class Lookahead {
 public:
  Lookahead() = default;
  // Fetches nothing unless one stride is 1.
  Lookahead(const Matrix& matrix, int64_t rows, int64_t columns) {
    if (rows <= 0 || columns <= 0 || (matrix.column != 1 && matrix.row != 1)) return;
    const bool by_rows = matrix.column == 1;
    run_ = matrix.start.as<char>();
    stride_ = (by_rows ? matrix.row : matrix.column) * matrix.start.bytes();
    bytes_ = (by_rows ? columns : rows) * matrix.start.bytes();
    runs_ = by_rows ? rows : columns;
  }

  bool pending() const { return runs_ > 0; }

  // Shares what is left among that many calls of Step.
  void Spread(int64_t steps) {
    if (runs_ > 0) lines_per_step_ = CeilDiv(runs_ * CeilDiv(bytes_, kLineBytes), steps);
  }

  JAX_DEVOPS_SIMD void Step() {
    for (int64_t line = 0; line < lines_per_step_ && runs_ > 0; ++line) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      offset_ += kLineBytes;
      if (offset_ >= bytes_) offset_ = 0, run_ += stride_, --runs_;
    }
  }

 private:
  const char* run_ = nullptr;
  int64_t stride_ = 0, bytes_ = 0, runs_ = 0, offset_ = 0, lines_per_step_ = 0;
};

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
