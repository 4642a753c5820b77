#pragma once

#include "ops/gemm.h"

namespace jax_devops::ops {

// (a, values, scales[, c][, residual]) -> (out): a gemm whose b is stored as docs/quantize.md says.
// values is uint32 [batch..., panels, groups, words, 16], and scales is float32 [batch..., panels,
// groups, 16] with the same batch axes. n is 16 * panels, and k is groups * words * 32 / bits: the
// caller pads. The others are as in gemm, but never float64. Attributes: bits, alpha, beta,
// activation, has_c, and optionally has_residual and quantize_a, which lets a be rounded to 8 bits.
struct QuantizedGemm {
  static constexpr int kPanelColumns = 16;
  Gemm product;  // Its b is `values`, whose batch strides count words. a is not transposed.
  const float* scales;
  int64_t groups, words;
  int bits;  // 4 or 8.
  bool quantize_a;
};

}  // namespace jax_devops::ops
