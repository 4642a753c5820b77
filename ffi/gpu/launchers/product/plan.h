// Chooses how to tile and split a product, and launches it.
#pragma once

#include <initializer_list>

#include "gpu/kernels/product/tiles.h"
#include "gpu/launchers/product/tensor.h"

namespace jax_devops::gpu::product {

struct Problem {
  Dtype dtype;
  int64_t m, n, k, examples;
  bool rows_fastest;
};

struct Plan {
  TileKind kind;
  TileShape tile;
  int64_t splits, split_terms;
  double cycles;  // An estimate, good only for comparing plans.
};

// The cheapest plan with one of these tiles whose partial sums fit in `workspace_bytes`. It depends
// on nothing else, so a call gives the same bits on every run.
Plan ChoosePlan(const Problem& problem, std::initializer_list<TileKind> kinds, const Device& device,
                int64_t workspace_bytes);

// Fills in how `product` is divided among blocks.
LaunchShape Divide(Product& product, Dtype dtype, const Plan& plan, Workspace workspace);

// Adds up the partial sums, if there are any, and writes the result.
void SumPartials(const Product& product, Dtype dtype, const Stream& stream);

// Such as gemm_large_f16.
std::string KernelName(std::string_view module, TileKind kind, Dtype dtype);

template <class Params>
void LaunchProduct(std::string_view module, Params params, Dtype dtype, const Plan& plan,
                   Workspace workspace, const Stream& stream) {
  const LaunchShape shape = Divide(params, dtype, plan, workspace);
  Launch(stream, {module, KernelName(module, plan.kind, dtype)}, shape, params);
  SumPartials(params, dtype, stream);
}

}  // namespace jax_devops::gpu::product
