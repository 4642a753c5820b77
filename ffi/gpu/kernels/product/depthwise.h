// Convolutions whose groups are too narrow for a tile. Memory bounds them, and the caches serve the
// overlap between windows.
#pragma once

#include "gpu/kernels/product/params.h"

namespace jax_devops::gpu::product {

// Tap t of output o reads input start + o * stride + t * dilation.
struct ConvAxis {
  int64_t input, output, taps, start, stride, dilation;
};

// The strides of an image array, whose outer axis is the image, or of weights, where it is the
// filter.
struct Strides {
  int64_t outer, group, z, y, x, channel;
};

// A thread computes this many rows of one column, so that it loads each weight once for all. Packs
// of channels take more registers per row.
constexpr int DepthwiseRows(bool packed) { return packed ? 4 : 8; }

// The arrays are those of a Product: A is the image, B the weights and C the bias. Its batch
// includes the images.
struct DepthwiseParams {
  Grid grid;
  const void* x;
  const void* w;
  const void* bias;
  const void* residual;
  void* y;
  Strides x_strides, w_strides, y_strides, residual_strides;
  ConvAxis deep, down, across;
  int64_t channels;     // Per group.
  WideDivisor filters;  // Per group.
  ops::Activation activation;
  // Within a frame, a thread's index has the digits (rows, column, filter or pack of them) if
  // `channels_last`, and else (filter, rows, column).
  bool channels_last;
  Radix<int64_t> radix;
  int64_t image_threads;
  WideDivisor image_blocks, frames;  // A block's index has these digits, and then its image.
  LoopNest<Product::kArrays> batch;
};

// A block of the weights' gradient sums a square of taps, this wide, over its share of the pixels.
inline constexpr int kPatch = 3;

struct DepthwiseGradParams {
  enum { kX, kDy, kDw, kArrays };
  Grid grid;
  const void* x;
  const void* dy;
  void* dw;
  void* partials;  // [example][split][weights], laid out like dw; or null with one split.
  int64_t weights;
  Strides x_strides, dy_strides, dw_strides;
  ConvAxis deep, down, across;
  Radix<int64_t, 4> pixel_radix;  // (image, y, x), or in a volume (image, z, y, x).
  int64_t pixels, split_pixels;
  Radix<int64_t> plane_radix;  // A plane of taps is (group, channel, filter).
  int64_t planes;
  int lane_bits;  // A block takes 2^lane_bits planes, one per neighbouring thread.
  enum { kPlane, kTapZ, kTapY, kTapX, kSlice, kPlaces };
  LoopNest<kPlaces> blocks;
  WideDivisor splits;
  LoopNest<kArrays> batch;
};

}  // namespace jax_devops::gpu::product
