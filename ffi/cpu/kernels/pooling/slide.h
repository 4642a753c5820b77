// The second pass over a tile: the window slides along the folded rows.
#pragma once

#include "cpu/kernels/pooling/fold.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling {

// What remains to divide a sum by, for a window with this many columns.
template <class C>
JAX_DEVOPS_SIMD C Scale(const Problem& p, int64_t columns) {
  return 1 / static_cast<C>(p.count_padding ? TapCount(p) : columns);
}

// Each lane takes a channel. This can run any problem.
template <class C, Reduction kKind>
void SlideChannels(const Problem& p, const Tile& tile, const Folded<C, kKind> folded,
                   const Results<C, kKind> results) {
  using P = Partial<C, kKind>;
  const Axis w = p.w;
  const int64_t channels = p.channels, rows = tile.rows();
  const int64_t vectors = CeilDiv(channels, kLanes<C>), row_step = tile.w.size() * channels;
  const C usual_scale = Scale<C>(p, w.kernel);
  for (int64_t i = tile.w.begin; i < tile.w.end; ++i) {
    const Span span = PixelsOf(w, i);
    const bool is_cut = kKind == kSum && span.size() != w.kernel;
    const C scale = is_cut ? Scale<C>(p, span.size()) : usual_scale;
    const int64_t start = Start(w, i);
    int64_t from = -folded.columns.begin * channels, to = (i - tile.w.begin) * channels;
    for (int64_t row = 0; row < rows; ++row, from += folded.pitch, to += row_step) {
      InFours(vectors, [&]<int N>(int64_t vector) JAX_DEVOPS_INLINED {
        const int64_t c = vector * kLanes<C>;
        P totals[N];
        Reduce(totals, span, [&](int64_t column, int n) JAX_DEVOPS_INLINED {
          return folded.Get(from + column * channels + c + n * kLanes<C>).Shifted(column - start);
        });
        for (int n = 0; n < N; ++n) {
          const int64_t lane = c + n * kLanes<C>;
          results.Put(to + lane, totals[n], scale, n + 1 < N ? kLanes<C> : channels - lane);
        }
      });
    }
  }
}

// The largest stride for which SlidePixels is compiled.
constexpr int kMostStride = 4;

// Which window lane i works on, and the reverse. AVX2 moves lanes between its halves slowly, so
// with a stride of 2 the middle quarters stay swapped until the taps are merged.
template <int kStride>
constexpr int WindowOf(int i, int n) {
  if (kStride != 2 || kVectorBytes != 32) return i;
  const int quarter = i / (n / 4);
  return quarter == 1 ? i + n / 4 : quarter == 2 ? i - n / 4 : i;
}

// Each lane takes its window's first element from kStride vectors. `a` holds those of the first
// kPart vectors, and `b` is the next.
template <int kStride, int kPart>
constexpr int Strided(int i, int n) {
  i = WindowOf<kStride>(i, n);
  if (i * kStride / n == kPart) return n + i * kStride % n;
  return kPart == 1 ? i * kStride % n : i;
}

template <int kStride, int kPart = kStride - 1, class C, Reduction kKind>
JAX_DEVOPS_SIMD Partial<C, kKind> GetStrided(const Folded<C, kKind>& folded, int64_t at) {
  if constexpr (kPart == 0) {
    return folded.Get(at);
  } else {
    return Partial<C, kKind>::template Shuffled<Strided<kStride, kPart>>(
        GetStrided<kStride, kPart - 1>(folded, at), folded.Get(at + kPart * kLanes<C>));
  }
}

// Each lane takes a result, for one channel or a stride of 1. If the folded rows are `dense`, as
// far apart as the windows' are, vectors run on from row to row. `places` holds each result's
// offset in its row, and is null if no tap falls outside one. kKernel, if not 0, is the window's
// width.
template <class C, Reduction kKind, int kStride, int kKernel = 0>
void SlidePixels(const Problem& p, const Tile& tile, const Folded<C, kKind> folded,
                 const Results<C, kKind> results, bool dense,
                 const UnsignedOfSize<sizeof(C)>* places) {
  using P = Partial<C, kKind>;
  using Tap = typename P::Tap;
  const int64_t kernel = kKernel ? kKernel : p.w.kernel, channels = kStride == 1 ? p.channels : 1;
  const int64_t shift = (Start(p.w, tile.w.begin) - folded.columns.begin) * channels;
  const Tap limit = folded.columns.size() * channels;
  const C scale = Scale<C>(p, kernel);
  const bool counts = kKind == kSum && !p.count_padding;
  int64_t rows = tile.rows(), length = tile.w.size() * channels;
  if (dense) length *= rows, rows = 1;

  const auto slide = [&]<bool kIsCut>(int64_t row) JAX_DEVOPS_INLINED {
    ForEachVector<C>(length, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
      auto place = kIsCut ? LoadPack<kLanes<C>>(places + i) * kStride : typename P::Taps{};
      place = Shuffle<WindowOf<kStride>>(place, place);
      Vec<C> count{};
      const auto term = [&](int64_t t) JAX_DEVOPS_INLINED {
        const int64_t offset = shift + t * channels;
        const P taps = GetStrided<kStride>(folded, row * folded.pitch + i * kStride + offset);
        if constexpr (!kIsCut) return taps.Shifted(t);
        const auto inside = place + Tap(offset) < limit;
        if constexpr (kKind == kSum) count = inside ? count + 1 : count;
        return taps.Shifted(t).Only(inside);
      };
      P total = term(0);
      for (int64_t t = 1; t < kernel; ++t) total.Merge(term(t));
      total = P::template Shuffled<WindowOf<kStride>>(total, total);
      count = Shuffle<WindowOf<kStride>>(count, count);
      if (kIsCut && counts) return results.Put(row * length + i, total, 1 / count, lanes);
      results.Put(row * length + i, total, scale, lanes);
    });
  };
  for (int64_t row = 0; row < rows; ++row) {
    places ? slide.template operator()<true>(row) : slide.template operator()<false>(row);
  }
}

// Windows of 2 and 3 are so short that a loop over their taps would take most of the time.
template <class C, Reduction kKind>
decltype(&SlidePixels<C, kKind, 1>) SlidePixelsFor(const Axis& w) {
  if (w.stride == 1)
    return w.kernel == 3 ? &SlidePixels<C, kKind, 1, 3> : &SlidePixels<C, kKind, 1>;
  if (w.stride > 2) return w.stride == 3 ? &SlidePixels<C, kKind, 3> : &SlidePixels<C, kKind, 4>;
  if (w.kernel == 2) return SlidePixels<C, kKind, 2, 2>;
  return w.kernel == 3 ? &SlidePixels<C, kKind, 2, 3> : &SlidePixels<C, kKind, 2>;
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling
