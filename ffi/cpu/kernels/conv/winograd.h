// Winograd's F(4x4, 3x3). A 6x6 tile of the input and a filter are each taken to 36 points, where
// the convolution is 36 separate products over channels, and from there to a 4x4 tile of the
// output. That takes 36 multiplications in place of 144. In 3-D, the frames of the window count
// as more channels. A 2x2 window is a 3x3 one that starts with zeros, which leaves 25 points in
// place of 64 multiplications. A 1x3 window has tiles of one row, and 6 in place of 12.
//
// Every output of a tile shares the rounding of those 36 sums, whose size we call the tile's scale,
// though only some of their terms are in its window. A huge value elsewhere in the tile, or a
// window of zeros, leaves an output that is faint beside the scale. Faint outputs are never kept.
#pragma once

#include "cpu/kernels/conv/convolution.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products::winograd {

constexpr int kOutputs = 4, kInputs = 6;

// Of a tile, along an axis with that many taps. It has as many points as inputs.
constexpr int OutputsOf(int64_t taps) { return taps == 1 ? 1 : kOutputs; }
constexpr int InputsOf(int64_t taps) { return OutputsOf(taps) + taps - 1; }

inline int PointsOf(const Convolution& conv) {
  return InputsOf(conv.window.h.kernel) * InputsOf(conv.window.w.kernel);
}

// The share of the scale below which an output is faint: a few times the most that rounding leaves.
constexpr float kFaint = 0x1p-19f;
// A milder outlier shows in all filters at once. Summed over them, a tile's least outputs are
// ordinarily 2^-7 of its scales; below this share the tile is dim, and one window is looked at.
constexpr float kDim = 0x1p-10f;

// Tiles count along rows, then down a frame, then through the frames and the images.
struct Tiling {
  int64_t height;  // Of one tile.
  int64_t frames, rows, columns, count;

  explicit Tiling(const Convolution& conv)
      : height(OutputsOf(conv.window.h.kernel)),
        frames(conv.window.d.output),
        rows(CeilDiv(conv.window.h.output, height)),
        columns(CeilDiv(conv.window.w.output, kOutputs)),
        count(conv.images * frames * rows * columns) {}

  // A tile's first output.
  Pixel Corner(int64_t tile) const {
    const int64_t row = tile / columns, frame = row / rows;
    return {frame / frames, frame % frames, row % rows * height, tile % columns * kOutputs};
  }
};

// The tiles that must be computed again. Any thread may mark one.
class SpoiledTiles {
 public:
  explicit SpoiledTiles(const Convolution& conv);
  void Mark(int64_t tile);
  // Whether to compute the whole convolution again instead.
  bool TooMany() const;
  void Recompute(const Convolution& conv, const Pool& pool) const;

 private:
  const Tiling tiling_;
  const Scratch<bool> marks_;
  int64_t count_ = 0;
};

// A tile's outputs before the epilogue, as [rows, columns, filters].
struct TileSums {
  float* data;
  int64_t row, column;
  int64_t rows, columns;  // Fewer at the edge of an image.
};

// Sums a tile's faint outputs term by term. Returns false if it finds the tile spoiled.
bool SettleFaintOutputs(const Convolution& conv, Pixel corner, Span filters, const float* scales,
                        const TileSums& sums);

// Whether the window of a dim tile's least pixel is small beside the scale, which spoils the tile.
bool HasSmallWindow(const Convolution& conv, Pixel corner, Span filters, const float* scales,
                    const TileSums& sums);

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

// These two take a window of one frame.
void TransformInputs(const Convolution& conv, Span tiles, const Inputs& to);

// To rows `first_row` on of Panels [depth, filters].
void TransformWeights(const Convolution& conv, Span filters, Span channels, const Points& to,
                      int64_t first_row, int64_t depth);

// Fills `conv.transformed`.
void PackTransformed(const Convolution& conv, const Pool& pool);

// From [tiles, filters], in rows of whole vectors, to y.
void TransformOutputs(const Convolution& conv, Span tiles, Span filters, const Points& from,
                      SpoiledTiles& spoiled);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products::winograd
