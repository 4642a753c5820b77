// What the parsers of the matrix products share.
#pragma once

#include "ops/gemm.h"
#include "ops/parse/batch_axes.h"

namespace jax_devops::ops {

// Takes the epilogue's operands and attributes, and makes the batch. `op` has all else already.
void ParseEpilogueAndBatch(Call& call, const BatchAxes& a, const BatchAxes& b, const Buffer& out,
                           Gemm& op);

}  // namespace jax_devops::ops
