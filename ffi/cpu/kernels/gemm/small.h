// Products that are too small or too thin to repay packing.
#pragma once

#include "cpu/kernels/gemm/product.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {

// As RunProducts. Returns false, and does nothing, if another path is to run them.
bool RunSmallProducts(const Product& first, const Batch<5>& batch, const Pool& pool,
                      const Planner& planner);

// Tiles that read both operands where they lie, and go through all of k at once.
constexpr int64_t kMostUnpackedDepth = 256;
void RunUnpacked(const Product& first, const Batch<5>& batch, const Pool& pool);
double UnpackedCycles(const Product& product);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
