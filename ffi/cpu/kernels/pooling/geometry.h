// Which pixels and windows meet, and how the pools cut and walk their arrays.
#pragma once

#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/walk.h"
#include "ops/pooling.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling {

using Axis = ops::WindowAxis;

struct Span {
  int64_t begin, end;
  JAX_DEVOPS_SIMD int64_t size() const { return end - begin; }
  JAX_DEVOPS_SIMD bool Holds(int64_t i) const { return uint64_t(i - begin) < uint64_t(size()); }
};

// For n >= 0. The usual strides need no division.
JAX_DEVOPS_SIMD int64_t Strides(const Axis& axis, int64_t n) {
  return axis.stride <= 2 ? n >> (axis.stride - 1) : n / axis.stride;
}

JAX_DEVOPS_SIMD int64_t Start(const Axis& axis, int64_t window) {
  return window * axis.stride - axis.pad;
}

JAX_DEVOPS_SIMD Span PixelsOf(const Axis& axis, int64_t window) {
  const int64_t start = Start(axis, window);
  return {Clamp(start, 0, axis.input), Clamp(start + axis.kernel, 0, axis.input)};
}

// How many windows start before this pixel.
JAX_DEVOPS_SIMD int64_t StartingBefore(const Axis& axis, int64_t pixel) {
  return Min(axis.output, Strides(axis, Max(pixel + axis.pad + axis.stride - 1, 0)));
}

JAX_DEVOPS_SIMD Span WindowsOver(const Axis& axis, int64_t pixel) {
  return {StartingBefore(axis, pixel - axis.kernel + 1), StartingBefore(axis, pixel + 1)};
}

// The windows that read no padding.
JAX_DEVOPS_SIMD Span WholeWindows(const Axis& axis) {
  const int64_t begin = StartingBefore(axis, 0);
  return {begin, Max(begin, StartingBefore(axis, axis.input - axis.kernel + 1))};
}

JAX_DEVOPS_SIMD bool ReadsPadding(const Axis& axis) {
  return axis.pad > 0 || Start(axis, axis.output - 1) + axis.kernel > axis.input;
}

inline bool ReadsPadding(const ops::PoolPlanes& p) {
  return ReadsPadding(p.d) || ReadsPadding(p.h) || ReadsPadding(p.w);
}

inline bool IsUnit(const Axis& axis) {
  return axis.input == 1 && axis.output == 1 && axis.kernel == 1 && axis.pad == 0;
}

// Whether one window covers the image exactly.
inline bool IsGlobal(const ops::PoolPlanes& p) {
  return IsUnit(p.d) && IsUnit(p.h) && p.w.output == 1 && p.w.pad == 0 && p.w.kernel == p.w.input;
}

JAX_DEVOPS_SIMD int64_t TapCount(const ops::PoolPlanes& p) {
  return p.d.kernel * p.h.kernel * p.w.kernel;
}

// Calls body.operator()<N>(i) for items [i, i + N), which share their loops and hide each other's
// latency. Only the first `most_in_fours` items are taken in fours.
template <class Body>
JAX_DEVOPS_SIMD void InFours(int64_t count, int64_t most_in_fours, const Body& body) {
  int64_t i = 0;
  for (; i + 4 <= most_in_fours; i += 4) body.template operator()<4>(i);
  for (; i < count; ++i) body.template operator()<1>(i);
}

template <class Body>
JAX_DEVOPS_SIMD void InFours(int64_t count, const Body& body) {
  InFours(count, count, body);
}

// A part of an array [planes, D, H, W, channels], with all channels.
struct Tile {
  Span planes, d, h, w;
  int64_t rows() const { return planes.size() * d.size() * h.size(); }
};

// Cuts such an array into tiles.
struct Tiling {
  int64_t totals[4], sizes[4];

  int64_t count() const {
    int64_t tiles = 1;
    for (int axis = 0; axis < 4; ++axis) tiles *= CeilDiv(totals[axis], sizes[axis]);
    return tiles;
  }

  int64_t pixels() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

  // Calls body(tile, its first pixel) for tiles [begin, end).
  template <class Body>
  JAX_DEVOPS_SIMD void ForEach(int64_t begin, int64_t end, const Body& body) const {
    int64_t at[4];
    for (int64_t axis = 3, rest = begin; axis >= 0; --axis) {
      const int64_t tiles = CeilDiv(totals[axis], sizes[axis]);
      at[axis] = rest % tiles * sizes[axis];
      rest /= tiles;
    }
    const auto span = [&](int i) { return Span{at[i], Min(at[i] + sizes[i], totals[i])}; };
    for (; begin < end; ++begin) {
      body(Tile{span(0), span(1), span(2), span(3)},
           ((at[0] * totals[1] + at[1]) * totals[2] + at[2]) * totals[3] + at[3]);
      for (int axis = 3; axis >= 0 && (at[axis] += sizes[axis]) >= totals[axis]; --axis) {
        at[axis] = 0;
      }
    }
  }
};

// The size, of at most `most` but at least 1, that cuts `total` into the fewest and evenest parts.
JAX_DEVOPS_SIMD int64_t EvenSize(int64_t total, int64_t most) {
  return CeilDiv(total, CeilDiv(total, Max(most, 1)));
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling
