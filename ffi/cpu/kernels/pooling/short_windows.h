// Windows of few taps, in one pass: each lane takes a channel, and reads all taps from x.
#pragma once

#include "cpu/kernels/pooling/fold.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling {

constexpr int kMostShortTaps = 27;

// The pixels of a window, in row-major order.
template <class C>
struct TapList {
  struct {
    int64_t offset;
    UnsignedOfSize<sizeof(C)> tap;
  } of[kMostShortTaps];
  int count = 0;
  // The offsets of those that neither the last window nor the last row of windows has read.
  int64_t fresh[kMostShortTaps];
  int fresh_count = 0;
  C scale;  // Of a sum.
};

// Pools `lanes` channels at each place of the nest.
template <class T, Reduction kKind, bool kWholeVectors>
[[gnu::noinline]] void PoolNest(const T* from, const Results<T, kKind> results, int64_t to,
                                const Nest& nest, const TapList<Compute<T>>& taps, int64_t lanes) {
  using P = Partial<Compute<T>, kKind>;
  lanes = kWholeVectors ? kLanes<T> : Clamp<int64_t>(lanes, 1, kLanes<T> - 1);
  const int count = taps.count;
  constexpr int64_t kAhead = 4096 / sizeof(T);
  const Compute<T> scale = taps.scale;
  ForEachLine(nest, [&](int64_t source, int64_t target, Loop line) JAX_DEVOPS_INLINED {
    InFours(line.count, [&]<int N>(int64_t i) JAX_DEVOPS_INLINED {
      const T* at = from + source + i * line.from;
      const auto term = [&](int t, int n) JAX_DEVOPS_INLINED {
        return P{Load(at + taps.of[t].offset + n * line.from, lanes), Splat(taps.of[t].tap)};
      };
      for (int t = 0; t < taps.fresh_count; ++t) {
        for (int n = 0; n < N; ++n) PrefetchStream(at + taps.fresh[t] + kAhead + n * line.from);
      }
      P totals[N];
      for (int n = 0; n < N; ++n) totals[n] = term(0, n);
      for (int t = 1; t < count; ++t) {
        for (int n = 0; n < N; ++n) totals[n].Append(term(t, n));
      }
      for (int n = 0; n < N; ++n) {
        results.Put(to + target + (i + n) * line.to, totals[n], scale, lanes);
      }
    });
  });
}

// Calls body(first, count) for runs of windows that the padding cuts alike.
template <class Body>
JAX_DEVOPS_SIMD void ForEachAlike(const Axis& axis, Span windows, const Body& body) {
  const Span whole = WholeWindows(axis);
  for (int64_t i = windows.begin, count; i < windows.end; i += count) {
    count = whole.Holds(i) ? Min(whole.end, windows.end) - i : 1;
    body(i, count);
  }
}

// Every window must have a pixel.
template <class T, Reduction kKind>
void PoolShortWindows(const Problem& p, const Pool& pool) {
  using C = Compute<T>;
  constexpr int64_t kTileResults = 16 << 10;  // The edges of a tile find its pixels in the cache.
  const int64_t channels = p.channels, tail = channels % kLanes<T>, whole = channels - tail;
  const int64_t row = p.w.input * channels, slice = p.h.input * row, plane = p.d.input * slice;
  const int64_t y_row = p.w.output * channels, y_slice = p.h.output * y_row;
  const int64_t y_plane = p.d.output * y_slice, size = TapCount(p);
  const Results<T, kKind> results{static_cast<T*>(p.y), p.argmax};

  const auto pool_alike = [&](Span planes, int64_t d, Span hs, Span ws) {
    const Span ds = PixelsOf(p.d, d), rows = PixelsOf(p.h, hs.begin);
    const Span columns = PixelsOf(p.w, ws.begin);
    TapList<C> taps;
    for (int64_t i = ds.begin; i < ds.end; ++i) {
      for (int64_t j = rows.begin; j < rows.end; ++j) {
        const int64_t tap_row = (i - Start(p.d, d)) * p.h.kernel + j - Start(p.h, hs.begin);
        for (int64_t k = columns.begin; k < columns.end; ++k) {
          auto& added = taps.of[taps.count++];
          added.offset = i * slice + j * row + k * channels;
          added.tap = tap_row * p.w.kernel + k - Start(p.w, ws.begin);
          if (rows.end - j > p.h.stride || columns.end - k > p.w.stride) continue;
          taps.fresh[taps.fresh_count++] = added.offset;
        }
      }
    }
    taps.scale = 1 / static_cast<C>(p.count_padding ? size : taps.count);
    const Loop down{hs.size(), hs.size() > 1 ? p.h.stride * row : 0, y_row};
    const Loop along{ws.size(), ws.size() > 1 ? p.w.stride * channels : 0, channels};
    const Nest vectors{{down, along, {whole / kLanes<T>, kLanes<T>, kLanes<T>}}};
    const Nest tails{{{}, down, along}};
    for (int64_t i = planes.begin; i < planes.end; ++i) {
      const T* from = static_cast<const T*>(p.x) + i * plane;
      const int64_t to = i * y_plane + d * y_slice + hs.begin * y_row + ws.begin * channels;
      if (whole) PoolNest<T, kKind, true>(from, results, to, vectors, taps, 0);
      if (tail) PoolNest<T, kKind, false>(from + whole, results, to + whole, tails, taps, tail);
    }
  };

  Tiling tiles{{p.planes, p.d.output, p.h.output, p.w.output}, {}};
  for (int64_t axis = 3, room = kTileResults / channels; axis >= 0; --axis) {
    tiles.sizes[axis] = EvenSize(tiles.totals[axis], room);
    room /= tiles.totals[axis];
  }
  const double cost =
      StreamNanoseconds(sizeof(C) * tiles.pixels() * RoundUp(channels, kLanes<T>)) * (1 + size) / 2;
  ParallelRanges(pool, tiles.count(), cost, [&](int64_t begin, int64_t end) {
    tiles.ForEach(begin, end, [&](const Tile& tile, int64_t) {
      for (int64_t d = tile.d.begin; d < tile.d.end; ++d) {
        ForEachAlike(p.h, tile.h, [&](int64_t h, int64_t height) {
          ForEachAlike(p.w, tile.w, [&](int64_t w, int64_t width) {
            pool_alike(tile.planes, d, {h, h + height}, {w, w + width});
          });
        });
      }
    });
  });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling
