#pragma once

#include "core/batch.h"
#include "core/dtype.h"

namespace jax_devops::ops {

// Buffers have batch axes first, the image axis among them, which broadcast; the sizes below are
// those of one dense example. Boxes are [box_count, 4] in the compute type. Attribute: pool_size.
// Gradients are in the compute type too, and every example writes all of its own.
struct BorderShape {
  enum { kFeatures, kBoxes, kOut };  // Gradients use the index of their primal; argmax uses kOut.
  Dtype dtype;
  const void* boxes;
  Batch<3> batch;
  int64_t height, width;  // At least 1.
  int64_t channels;       // A multiple of 4.
  int64_t box_count, pool_size;
};

// (features [H, W, C], boxes) -> (out [R, pool_size + 1, C]).
struct BorderSample : BorderShape {
  const void* features;
  void* out;
};

// (dout, boxes) -> (dfeatures).
struct BorderSampleGrad : BorderShape {
  const void* dout;
  void* dfeatures;
};

// (features [C, H, W], boxes) -> (out [C / 4, R, 4], argmax). Samples are compared in the compute
// type. argmax names the first NaN, or else the first maximum.
struct BorderAlign : BorderShape {
  const void* features;
  void* out;
  int32_t* argmax;
};

// (dout, argmax, boxes) -> (dfeatures). An argmax outside [0, pool_size] contributes nothing.
struct BorderAlignGrad : BorderShape {
  const void* dout;
  const int32_t* argmax;
  void* dfeatures;
};

// Linear interpolation along one image axis: (1 - weight) * [low] + weight * [high].
template <class T>
struct BorderTap {
  bool inside;
  int64_t low, high;
  T weight;
};

// A sample is 0 unless both taps are inside.
template <class T>
struct BorderPoint {
  BorderTap<T> x, y;
};

template <class T>
JAX_DEVOPS_INLINE BorderTap<T> LocateTap(T position, int64_t size) {
  if (!(position >= T(-1) && position <= T(size))) return {false, 0, 0, T(0)};
  if (position < T(0)) position = T(0);
  const auto low = static_cast<int64_t>(position);
  if (low >= size - 1) return {true, size - 1, size - 1, T(0)};
  return {true, low, low + 1, position - T(low)};
}

// Point `step` of a box's top (side 0), left, bottom or right. Back ends share this arithmetic,
// since one rounding decides whether a point on the image's edge counts.
template <class T>
JAX_DEVOPS_INLINE BorderPoint<T> LocatePoint(const T* box, int side, int64_t step,
                                             int64_t pool_size, int64_t height, int64_t width) {
  const int start = side & 2, moving = side & 1;
  const T from = box[start + moving], to = box[2 - start + moving], fixed = box[start + 1 - moving];
  const T along = step == 0           ? from
                  : step == pool_size ? to
                                      : from + (to - from) * T(step) / T(pool_size);
  return {LocateTap(moving ? fixed : along, width), LocateTap(moving ? along : fixed, height)};
}

}  // namespace jax_devops::ops
