// The two sums from which conv and its gradients are made.
#pragma once

#include "gpu/kernels/product/depthwise.h"
#include "gpu/launchers/product/tensor.h"

namespace jax_devops::gpu::product {

// y[image, group, row, column, filter] is the sum over taps and channels of x * w. The gradient in
// the weights has the same arrays, with y given and w sought.
struct Correlation {
  Tensor x, w, y;
  ConvAxis down, across;
  Tensor bias, residual;  // Only their data and batch axes count.
  ops::Activation activation = ops::Activation::kNone;
};

// Replaces x and w by copies where that lets ImplicitOutputs use 16-byte loads and there is room.
void RepackInputs(Correlation& c, Workspace& workspace, const Stream& stream);

void ImplicitOutputs(const Correlation& c, Workspace workspace, const Stream& stream);
void ImplicitWeights(Correlation c, Workspace workspace, const Stream& stream);

void DepthwiseOutputs(const Correlation& c, const Stream& stream);
void DepthwiseWeights(const Correlation& c, Workspace workspace, const Stream& stream);

// For digits of these sizes. An empty axis has no index to split.
template <class Index = int64_t>
Radix<Index> RadixOf(int64_t middle, int64_t last) {
  using Size = decltype(Radix<Index>::last);
  return {Size(Max<int64_t>(middle, 1)), Size(Max<int64_t>(last, 1))};
}

}  // namespace jax_devops::gpu::product
