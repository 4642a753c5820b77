// The first pass over a tile: the rows of x of each row of windows are folded into one.
#pragma once

#include "cpu/kernels/pooling/partial.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling {

// The most rows that are read side by side: all of a 3x3x3 window's.
constexpr int kGroupRows = 9;

// A loop that steps through two arrays.
struct Loop {
  int64_t count = 1, from = 0, to = 0;
};

// The outermost loop first.
struct Nest {
  Loop loops[3];
};

// Calls body(from, to, line) for each start of the innermost loop. If that is short, the longest
// takes its place, which is what makes tiny images and few channels fast.
template <class Body>
JAX_DEVOPS_SIMD void ForEachLine(const Nest& nest, const Body& body) {
  Loop a = nest.loops[0], b = nest.loops[1], line = nest.loops[2];
  const auto consider = [&](Loop& outer) JAX_DEVOPS_INLINED {
    if (line.count >= 4 || outer.count <= line.count) return;
    const Loop shorter = line;
    line = outer;
    outer = shorter;
  };
  consider(b), consider(a);
  for (int64_t i = 0; i < a.count; ++i) {
    int64_t from = i * a.from, to = i * a.to;
    for (int64_t j = 0; j < b.count; ++j, from += b.from, to += b.to) body(from, to, line);
  }
}

// The folded rows of a tile, `pitch` elements apart.
template <class C, Reduction kKind>
struct Folded {
  using P = Partial<C, kKind>;
  C* values;
  C* extras;  // The taps of maxima, or what rounding has added to long sums.
  int64_t pitch;
  Span columns;  // The pixels that each row holds.

  JAX_DEVOPS_SIMD P Get(int64_t at) const {
    if constexpr (kKind != kArgmax) return {Load(values + at)};
    return {Load(values + at), BitCast<typename P::Taps>(Load(extras + at))};
  }

  JAX_DEVOPS_SIMD void Set(int64_t at, P p, int64_t lanes) const {
    Store(values + at, p.value, lanes);
    if constexpr (kKind == kArgmax) Store(extras + at, BitCast<Vec<C>>(p.tap), lanes);
  }

  // Sums are compensated, since a global pool may have a million rows.
  JAX_DEVOPS_SIMD void Append(int64_t at, P later, int64_t lanes) const {
    P total = Get(at);
    if constexpr (kKind == kSum) {
      const Vec<C> term = later.value - Load(extras + at), sum = total.value + term;
      Store(extras + at, Abs(sum) < kInfinity<C> ? (sum - total.value) - term : 0, lanes);
      total.value = sum;
    } else {
      total.Append(later);
    }
    Set(at, total, lanes);
  }
};

template <class C>
struct RowGroup {
  struct {
    int64_t offset;
    UnsignedOfSize<sizeof(C)> tap;
  } rows[kGroupRows] = {};
  int64_t ahead;  // From an element to its like in the next tile.
  C weight;       // Of a sum.
  int count = 0;
  bool is_first = true;
};

// Folds `lanes` elements at each place of the nest. kRows, if not 0, is the size of the group,
// which must then be the first.
template <class T, Reduction kKind, bool kWholeVectors, int kRows>
[[gnu::noinline]] void FoldNest(const T* from, Folded<Compute<T>, kKind> folded, int64_t to,
                                const Nest& nest, const RowGroup<Compute<T>>& group,
                                int64_t lanes) {
  using P = Partial<Compute<T>, kKind>;
  lanes = kWholeVectors ? kLanes<T> : Clamp<int64_t>(lanes, 1, kLanes<T> - 1);
  // A copy that no store can change, so that a few rows stay in registers.
  const std::conditional_t<kRows != 0, RowGroup<Compute<T>>, decltype(group)> own = group;
  const int count = kRows ? kRows : group.count;
  const bool is_first = kRows || group.is_first;
  const int64_t ahead = group.ahead;
  ForEachLine(nest, [&](int64_t source, int64_t target, Loop line) JAX_DEVOPS_INLINED {
    InFours(line.count, kRows ? 0 : line.count, [&]<int N>(int64_t i) JAX_DEVOPS_INLINED {
      const T* at = from + source + i * line.from;
      const auto term = [&](int row, int n) JAX_DEVOPS_INLINED {
        const T* x = at + own.rows[row].offset + n * line.from;
        PrefetchLater(x + ahead);
        return P{Load(x, lanes), Splat(own.rows[row].tap)};
      };
      P totals[N];
      for (int n = 0; n < N; ++n) totals[n] = term(0, n);
      for (int row = 1; row < count; ++row) {
        for (int n = 0; n < N; ++n) totals[n].Append(term(row, n));
      }
      for (int n = 0; n < N && kKind == kSum; ++n) totals[n].value *= own.weight;
      const int64_t place = to + target + i * line.to;
      if (is_first) [[likely]] {
        for (int n = 0; n < N; ++n) folded.Set(place + n * line.to, totals[n], lanes);
      } else {
        for (int n = 0; n < N; ++n) folded.Append(place + n * line.to, totals[n], lanes);
      }
    });
  });
}

template <class T, Reduction kKind, bool kWholeVectors>
JAX_DEVOPS_SIMD auto FoldNestFor(const RowGroup<Compute<T>>& group) {
  if (group.is_first && group.count == 2) return FoldNest<T, kKind, kWholeVectors, 2>;
  if (group.is_first && group.count == 3) return FoldNest<T, kKind, kWholeVectors, 3>;
  if (group.is_first && group.count == 9) return FoldNest<T, kKind, kWholeVectors, 9>;
  return FoldNest<T, kKind, kWholeVectors, 0>;
}

// Without count_padding, this pass divides by the number of rows that each window has.
template <class T, Reduction kKind>
void Fold(const Problem& p, const Tile& tile, const Folded<Compute<T>, kKind>& folded,
          int64_t ahead) {
  using C = Compute<T>;
  const int64_t row = p.w.input * p.channels, slice = p.h.input * row, plane = p.d.input * slice;
  const int64_t width = folded.columns.size() * p.channels;
  const int64_t folded_slice = tile.h.size() * folded.pitch;
  const Loop planes{tile.planes.size(), plane, tile.d.size() * folded_slice};
  const T* from =
      static_cast<const T*>(p.x) + tile.planes.begin * plane + folded.columns.begin * p.channels;
  if (kKind == kSum && p.d.kernel * p.h.kernel > kGroupRows) {
    Fill(folded.extras, 0, planes.count * planes.to);
  }
  const Span alike = WholeWindows(p.h);
  for (int64_t d = tile.d.begin; d < tile.d.end; ++d) {
    const Span ds = PixelsOf(p.d, d);
    for (int64_t h = tile.h.begin, count; h < tile.h.end; h += count) {
      count = alike.Holds(h) ? Min(alike.end, tile.h.end) - h : 1;
      const Span hs = PixelsOf(p.h, h);
      const int64_t to = (d - tile.d.begin) * folded_slice + (h - tile.h.begin) * folded.pitch;
      Loop rows{count, count > 1 ? p.h.stride * row : 0, folded.pitch};
      int64_t length = width;
      if (rows.from == width && rows.to == width) length *= count, rows = {};

      RowGroup<C> group;
      group.ahead = ahead;
      group.weight = p.count_padding ? 1 : 1 / static_cast<C>(ds.size() * hs.size());
      if (ds.size() == 0 || hs.size() == 0) {
        Partial<C, kKind> none;
        none.value *= group.weight;
        for (int64_t i = 0; i < planes.count; ++i) {
          for (int64_t j = 0, size = count * folded.pitch; j < size; j += kLanes<T>) {
            folded.Set(to + i * planes.to + j, none, size - j);
          }
        }
      }

      const int64_t tail = length % kLanes<T>, whole = length - tail;
      const Nest vectors{{planes, rows, {whole / kLanes<T>, kLanes<T>, kLanes<T>}}};
      const Nest tails{{{}, planes, rows}};
      for (int64_t i = ds.begin; i < ds.end; ++i) {
        for (int64_t j = hs.begin; j < hs.end; ++j) {
          auto& added = group.rows[group.count++];
          added.offset = i * slice + j * row;
          added.tap = ((i - Start(p.d, d)) * p.h.kernel + j - Start(p.h, h)) * p.w.kernel;
          if (group.count < kGroupRows && (i + 1 < ds.end || j + 1 < hs.end)) continue;
          if (whole) FoldNestFor<T, kKind, true>(group)(from, folded, to, vectors, group, 0);
          if (tail) {
            FoldNestFor<T, kKind, false>(group)(from + whole, folded, to + whole, tails, group,
                                                tail);
          }
          group.count = 0, group.is_first = false;
        }
      }
    }
  }
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling
