#include "ops/parse.h"
#include "ops/parse/checks.h"
#include "ops/parse/product.h"

namespace jax_devops::ops {

void Parse(Call& call, QuantizedGemm& op) {
  constexpr int64_t kColumns = QuantizedGemm::kPanelColumns;
  const Buffer a = call.Operand("a", 2), values = call.Operand("values", 4);
  const Buffer scales = call.Operand("scales", 3), out = call.Result("out", 2);
  RequireKind(a, IsFloat(a.dtype) && a.dtype != Dtype::kF64, "float16, bfloat16 or float32");
  RequireDtype(values, Dtype::kU32);
  RequireDtype(scales, Dtype::kF32);
  RequireDtype(out, a.dtype);
  const int64_t bits = call.Int("bits");
  Require(bits == 4 || bits == 8, "attribute bits must be 4 or 8, got ", bits);
  const int64_t panels = values.dim(-4), groups = values.dim(-3), words = values.dim(-2);
  Require(words > 0, "a group of values must have a word, got shape ", values.shape);
  RequireLast(values, {kColumns});
  RequireLast(scales, {panels, groups, kColumns});
  RequireBatch(Leading(scales, 3).Full(), Leading(values, 4));
  const int64_t depth[] = {groups, words, 32 / bits}, width[] = {panels, kColumns};
  const int64_t m = a.dim(-2), k = Shape(depth).count(), n = Shape(width).count();
  RequireLast(a, {k});
  RequireLast(out, {m, n});

  op = {.product = {},
        .scales = static_cast<const float*>(scales.data),
        .groups = groups,
        .words = words,
        .bits = static_cast<int>(bits),
        .quantize_a = call.Flag("quantize_a", false)};
  Gemm& product = op.product;
  product.dtype = a.dtype, product.b_dtype = values.dtype;
  product.a = a.data, product.b = values.data, product.out = out.data;
  product.m = m, product.n = n, product.k = k;
  product.a_strides = {k, 1};
  ParseEpilogueAndBatch(call, Leading(a, 2), Leading(values, 4), out, product);
}

}  // namespace jax_devops::ops
