// A convolution over strided views. Both layouts, and each phase of an input gradient, are one.
#pragma once

#include "core/pool.h"
#include "cpu/kernels/gemm/split.h"
#include "ops/conv.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {

// Strides of [images, channels, rows, columns].
struct Images {
  Address start;
  int64_t image, channel, row, column;

  int64_t Offset(int64_t n, int64_t c, int64_t i, int64_t j) const {
    return n * image + c * channel + i * row + j * column;
  }
  // [pixels along a row, channels], from that element on.
  Matrix Pixels(int64_t n, int64_t c, int64_t i, int64_t j) const {
    return {start + Offset(n, c, i, j), column, channel};
  }
};

// Strides of [groups, filters, channels, rows, columns].
struct Weights {
  Address start;
  int64_t group, filter, channel, row, column;

  // [channels, filters] of tap (i, j), from that filter and channel on.
  Matrix Tap(int64_t g, int64_t f, int64_t c, int64_t i, int64_t j) const {
    return {start + (g * group + f * filter + c * channel + i * row + j * column), channel, filter};
  }
};

// A range along one axis.
struct Span {
  int64_t first, count;
};

inline Span SpanOf(const Parts& parts, int64_t part) {
  return {parts.Begin(part), parts.Size(part)};
}

// Output pixels that are worked on together.
struct Box {
  Span images, rows, columns;

  int64_t pixels() const { return images.count * rows.count * columns.count; }
};

struct Convolution {
  int64_t images, groups;
  int64_t channels, filters;  // Of one group.
  ops::Window window;         // Its padding may be negative.
  Images x;
  Weights w;
  Images y;
  bool highest_precision;  // Rules out Winograd.
  Address bias = {};
  Address residual = {};  // With the strides of y.
  ops::Activation activation = ops::Activation::kNone;

  int lanes() const { return x.start.dtype == Dtype::kF64 ? kLanes<double> : kLanes<float>; }
  int64_t taps() const { return window.h.kernel * window.w.kernel; }
  int64_t pixels() const { return images * window.h.output * window.w.output; }
  double multiply_adds() const { return double(pixels()) * groups * filters * channels * taps(); }

  // Whether one filter's weights are contiguous as [channels, rows, columns].
  bool HasDenseFilters() const {
    return w.channel == taps() && (window.h.kernel == 1 || w.row == window.w.kernel) &&
           (window.w.kernel == 1 || w.column == 1);
  }

  // [pixels along a row, filters], from that element on. Filters count across groups.
  Output OutputAt(int64_t n, int64_t f, int64_t i, int64_t j) const {
    const Matrix addend{residual + y.Offset(n, f, i, j), y.column, y.channel};
    return {y.Pixels(n, f, i, j), {bias + f, 0, 1}, addend, 1, 1, activation};
  }

  // How many pixels of a box in a row, in its own order, lie evenly spaced in y.
  int64_t EvenRun(const Box& box) const {
    const int64_t row = box.columns.count, image = row * box.rows.count;
    if (box.rows.count > 1 && y.row != row * y.column) return row;
    return y.image == image * y.column ? box.pixels() : image;
  }

  // Calls body(first pixel, pixels, n, i) for each such run, which starts in image n and row i.
  template <class Body>
  void ForEachRun(const Box& box, const Body& body) const {
    const int64_t run = EvenRun(box);
    for (int64_t pixel = 0; pixel < box.pixels(); pixel += run) {
      const int64_t row = pixel / box.columns.count;
      body(pixel, run, box.images.first + row / box.rows.count,
           box.rows.first + row % box.rows.count);
    }
  }
};

// All output pixels, cut into boxes of at most `most` pixels that are as wide as can be.
struct Boxes {
  Parts images, rows, columns;
  int64_t total, size, count;

  Boxes(const Convolution& conv, int64_t most)
      : images(Cut(conv.images, most / (conv.window.h.output * conv.window.w.output))),
        rows(Cut(conv.window.h.output, most / conv.window.w.output)),
        columns(Cut(conv.window.w.output, most)),
        total(conv.pixels()),
        size(images.size * rows.size * columns.size),
        count(images.count * rows.count * columns.count) {}

  Box operator[](int64_t index) const {
    const int64_t band = index / columns.count;
    return {SpanOf(images, band / rows.count), SpanOf(rows, band % rows.count),
            SpanOf(columns, index % columns.count)};
  }
};

// The plain convolution of these dense arrays.
Convolution Describe(const ops::ConvShape& shape, Address x, Address w, Address y);

// Chooses among the paths below.
void Convolve(const Convolution& conv, const Pool& pool, const Planner& planner);

// Vectors along filters: any convolution with at least one channel.
void ConvolveDirect(const Convolution& conv, const Pool& pool);

// Vectors along pixels: the same, but made for groups with too few filters to fill a vector.
void ConvolvePlanar(const Convolution& conv, const Pool& pool);

// Vectors along groups of one channel and one filter each, with channels last.
bool SuitsDepthwise(const Convolution& conv);
void ConvolveDepthwise(const Convolution& conv, const Pool& pool);

// 3x3 with a quarter of the multiplications. Returns false if NaN, huge values or zeros spoiled
// too many tiles to compute again one by one: all of y must then be.
bool CanUseWinograd(const Convolution& conv);
bool SuitsWinograd(const Convolution& conv);  // Whether it also beats ConvolveDirect.
bool ConvolveWinograd(const Convolution& conv, const Pool& pool);

// Packs the weights of some channels, from filter f of group g on. Rows of the panels go by
// [channel, tap] if the filters are dense, else by [tap, channel].
template <class F>
void PackWeights(const Convolution& conv, int64_t g, int64_t f, Span channels, Panels<F>& panels) {
  if (conv.HasDenseFilters()) {
    const Matrix filters{conv.w.Tap(g, f, channels.first, 0, 0).start, 1, conv.w.filter};
    return panels.Pack(filters, 0, panels.depth);
  }
  for (int64_t i = 0, row = 0; i < conv.window.h.kernel; ++i) {
    for (int64_t j = 0; j < conv.window.w.kernel; ++j, row += channels.count) {
      panels.Pack(conv.w.Tap(g, f, channels.first, i, j), row, channels.count);
    }
  }
}

// Calls body(example, pool) for a batch of convolutions that differ in their weights. Many examples
// get a thread each, and few share all threads in turn.
template <class Body>
void ForEachExample(const ops::ConvShape& shape, int64_t count, const Pool& pool,
                    const Planner& planner, const Body& body) {
  if (planner.dry_run) return body(0, pool);  // All examples choose alike.
  const double nanoseconds = FmaNanoseconds<float>(Describe(shape, {}, {}, {}).multiply_adds());
  if (count < 4 * pool.threads && UsefulThreads(pool, nanoseconds) >= Min(count, pool.threads)) {
    for (int64_t example = 0; example < count; ++example) body(example, pool);
    return;
  }
  ParallelFor(pool, count, nanoseconds + 1000, [&](int64_t example) { body(example, Pool{}); });
}

constexpr int64_t Gcd(int64_t a, int64_t b) { return b == 0 ? a : Gcd(b, a % b); }

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
