// The two sums from which conv and its gradients are made.
#pragma once

#include "gpu/kernels/product/depthwise.h"
#include "gpu/launchers/product/tensor.h"

namespace jax_devops::gpu::product {

// y[image, group, frame, row, column, filter] is the sum over taps and channels of x * w. The
// gradient in the weights has the same arrays, with y given and w sought.
struct Correlation {
  Tensor x, w, y;
  ConvAxis deep, down, across;
  Tensor bias;      // Only its data and batch axes count.
  Tensor residual;  // Has the sizes of y, or no data and no strides.
  ops::Activation activation = ops::Activation::kNone;

  const ConvAxis& along(AxisName axis) const {
    return axis == kZ ? deep : axis == kY ? down : across;
  }
  int64_t taps() const { return deep.taps * down.taps * across.taps; }
  int64_t pixels() const { return y[kOuter].size * y[kZ].size * y[kY].size * y[kX].size; }
};

// Whether the one tap of the one output reads the one input, as along an axis that images lack.
inline bool IsUnit(const ConvAxis& axis) {
  return axis.input == 1 && axis.output == 1 && axis.taps == 1 && axis.start == 0;
}

// Replaces x and w by copies where that lets ImplicitOutputs use 16-byte loads and there is room.
void RepackInputs(Correlation& c, Workspace& workspace, const Stream& stream);

void ImplicitOutputs(const Correlation& c, Workspace workspace, const Stream& stream);
void ImplicitWeights(Correlation c, Workspace workspace, const Stream& stream);

void DepthwiseOutputs(Correlation c, const Stream& stream);
void DepthwiseWeights(const Correlation& c, Workspace workspace, const Stream& stream);

// For digits of these sizes. An empty axis has no index to split.
template <class Index = int64_t>
Radix<Index> RadixOf(int64_t middle, int64_t last) {
  using Size = decltype(Radix<Index>::last);
  return {Size(Max<int64_t>(middle, 1)), Size(Max<int64_t>(last, 1))};
}
template <class Index = int64_t>
Radix<Index, 4> RadixOf(int64_t first, int64_t middle, int64_t last) {
  return {RadixOf<Index>(middle, last), RadixOf<Index>(1, first).last};
}

}  // namespace jax_devops::gpu::product
