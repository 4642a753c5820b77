// Winograd's F(4x4, 3x3). A 6x6 tile of the input and a filter are each taken to 36 points, where
// the convolution is 36 separate products over channels, and from there to a 4x4 tile of the
// output. That takes 36 multiplications in place of 144.
#pragma once

#include "cpu/kernels/conv/convolution.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products::winograd {

constexpr int kOutputs = 4, kInputs = 6, kPoints = kInputs * kInputs;

// Tiles count along rows, then down an image, then through the images.
struct Tiling {
  int64_t rows, columns, count;

  explicit Tiling(const Convolution& conv)
      : rows(CeilDiv(conv.window.h.output, kOutputs)),
        columns(CeilDiv(conv.window.w.output, kOutputs)),
        count(conv.images * rows * columns) {}
};

// One matrix for each point.
struct Points {
  float* data;
  int64_t stride;  // From one point to the next.

  float* operator[](int point) const { return data + point * stride; }
  Points operator+(int64_t offset) const { return {data + offset, stride}; }
};

// At each point, [tiles, channels] as blocks of `depth` channels, each contiguous.
struct Inputs {
  Points points;
  int64_t depth;         // Whole vectors.
  int64_t block_stride;  // From one block to the next.

  Inputs From(int64_t tile, int64_t block = 0) const {
    return {points + (block * block_stride + tile * depth), depth, block_stride};
  }
};

void TransformInputs(const Convolution& conv, Span tiles, const Inputs& to);

// To rows `first_row` on of Panels [depth, filters].
void TransformWeights(const Convolution& conv, Span filters, Span channels, const Points& to,
                      int64_t first_row, int64_t depth);

// From [tiles, filters], in rows of whole vectors, to y. Returns whether all sums were finite.
bool TransformOutputs(const Convolution& conv, Span tiles, Span filters, const Points& from);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products::winograd
