// Whole sets of a norm as a matrix, and the passes over it.
//
// A line is a row or a column. Sets and channels each have their numbers in tables, by line:
//
//   The case                    Sets are           Channels are
//   the last axis               rows               columns
//   another axis                columns            rows
//   groups, channels first      runs of rows       rows
//   groups, channels last       runs of columns    columns
#pragma once

#include "cpu/kernels/walk.h"
#include "ops/norm.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::norms {

// Columns are walked down this many rows at a time, which share the loads from the tables.
constexpr int64_t kBlockRows = 8;
// Sums restart after this many rows or elements of a row, which keeps their rounding error small.
constexpr int64_t kChunkRows = 128, kChunkColumns = 2048;

template <class V>
struct Two {
  V first, second;
  JAX_DEVOPS_SIMD Two operator+(Two other) const {
    return {first + other.first, second + other.second};
  }
};

// What the tables hold for one vector of elements. The compiler drops the loads of unused fields.
template <class V>
struct Point {
  // The mean is the pivot and an offset, since one float may miss it by much of the spread.
  V pivot, factor, shift;
  Two<V> means;
  V scale, bias;

  JAX_DEVOPS_SIMD V Normal(V x) const { return Fma(x - pivot, factor, shift); }
  JAX_DEVOPS_SIMD V Affine(V normal) const { return Fma(normal, scale, bias); }
};

// The scale or the bias. An absent one is a vector of constants, and its mask is 0.
template <class C>
struct ChannelTable {
  const C* data;
  int64_t mask;
  JAX_DEVOPS_SIMD const C* At(int64_t line) const { return data + (line & mask); }
};

template <class T, bool kRowSets, bool kRowChannels>
struct Tile {
  using C = Compute<T>;
  using V = Vec<T>;
  static constexpr bool kGrouped = kRowSets == kRowChannels;
  static constexpr double kPassCost = StreamNanoseconds(sizeof(C));  // For each element.

  const ops::Norm& op;
  const Pool& pool;  // Its threads share the rows.
  const T* x;
  T* out;
  int64_t rows, columns, stride;
  int64_t group;  // The lines of one set.
  int64_t ahead;  // How far on lies what is read next, in elements.
  ChannelTable<C> scale, bias;
  // These have a whole number of vectors.
  C *pivot, *factor, *shift;
  Two<C*> means;

  int64_t lines() const { return kRowSets ? rows : columns; }

  // Fills `pivot`, `factor` and `shift`.
  //
  // One pass gives the mean and the mean square about the pivot. The variance is their difference,
  // so where the pivot lay further from the mean than the spread, it is moved and the pass
  // repeated.
  void Measure() const {
    // The third has a constant set's very value as its pivot.
    constexpr int kMostPasses = 3;
    // A tall tile may not stay in the cache, and so takes its first pivots from a few rows.
    constexpr int64_t kSampleRows = 16, kTall = 32 * kSampleRows;
    Clear(pivot);
    if (!kRowSets && op.centered && rows >= kTall) {
      Tile sample = *this;
      sample.rows = kSampleRows, sample.stride *= rows / kSampleRows;
      sample.Moments();
      Convert(pivot, means.first, lines());
    }
    for (int pass = 1;; ++pass) {
      Moments();
      const bool may_move = op.centered && pass < kMostPasses;
      V moved{};
      for (int64_t i = 0; i < lines(); i += kLanes<T>) {
        const V offset = op.centered ? Load(means.first + i) : V{};
        const V variance = Load(means.second + i) - offset * offset;
        V root = Max(V{}, variance) + static_cast<C>(op.epsilon);
        for (int lane = 0; lane < kLanes<T>; ++lane) root[lane] = Root(root[lane]);
        Store(factor + i, 1 / root);
        Store(shift + i, -offset * (1 / root));
        if (!may_move) continue;
        const auto near = (offset * offset <= variance) & (variance < kInfinity<C>);
        Store(pivot + i, Load(pivot + i) + (near ? V{} : offset));
        moved = near ? moved : Splat(C{1});
      }
      if (!may_move || ReduceSum(moved) == 0) return;
    }
  }

  // Puts in `means` each line's sums; see Sum.
  template <class Add>
  void SumSets(const Add& add) const {
    Clear(means.first), Clear(means.second);
    Sum<kRowSets>(means, add);
  }

  // Turns those sums into the means over each line's whole set.
  void AverageSets() const {
    const C count = static_cast<C>(group * (kRowSets ? columns : rows));
    for (C* table : {means.first, means.second}) {
      for (int64_t start = 0; kGrouped && group > 1 && start < lines(); start += group) {
        double total = 0;
        for (int64_t i = 0; i < group; ++i) total += table[start + i];
        Fill(table + start, static_cast<C>(total), group);
      }
      for (int64_t i = 0; i < lines(); i += kLanes<T>) Store(table + i, Load(table + i) / count);
    }
  }

  // Adds to `totals` two sums for each row, or for each column. add(sums, point, at, lanes) returns
  // the sums with the terms of one more vector. The totals of columns are padded to whole vectors.
  template <bool kOfRows, class Add>
  void Sum(Two<C*> totals, const Add& add) const {
    if constexpr (kOfRows) {
      ShareRows(1, [&](int64_t top, int64_t bottom) { SumRows(top, bottom, totals, add); });
    } else if (rows <= kChunkRows) {
      SumColumns(0, rows, totals, add);
    } else {
      const int64_t chunks = CeilDiv(rows, kChunkRows), width = RoundUp(columns, kLanes<T>);
      const Scratch<C> parts(chunks * 2 * width);
      ParallelFor(pool, chunks, kPassCost * kChunkRows * columns, [&](int64_t chunk) {
        C* part = parts.data() + chunk * 2 * width;
        Fill(part, C{0}, 2 * width);
        const int64_t top = chunk * kChunkRows;
        SumColumns(top, Min(rows, top + kChunkRows), {part, part + width}, add);
      });
      AddParts(totals.first, parts.data(), chunks, 2 * width, width);
      AddParts(totals.second, parts.data() + width, chunks, 2 * width, width);
    }
  }

  // out = value(point, at, lanes)
  template <class Value>
  void Write(const Value& value) const {
    ShareRows(kRowSets ? 1 : kBlockRows,
              [&](int64_t top, int64_t bottom) { WriteRows(top, bottom, value); });
  }

  // Adds `count` arrays of `width` elements, which lie `step` apart, to `total`. Halving them in
  // place keeps the rounding error small however many there are.
  static void AddParts(C* total, C* parts, int64_t count, int64_t step, int64_t width) {
    const auto add = [width](C* to, const C* from) {
      ForEachVector<C>(width, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
        Store(to + i, Load(to + i, lanes) + Load(from + i, lanes), lanes);
      });
    };
    for (int64_t kept; count > 1; count = kept) {
      kept = CeilDiv(count, 2);
      for (int64_t i = kept; i < count; ++i) add(parts + (i - kept) * step, parts + i * step);
    }
    if (count) add(total, parts);
  }

 private:
  static C Root(C x) {
    if constexpr (sizeof(C) == 4) return __builtin_sqrtf(x);
    return __builtin_sqrt(x);
  }

  void Clear(C* table) const {
    for (int64_t i = 0; i < lines(); i += kLanes<T>) Store(table + i, V{});
  }

  void Moments() const {
    SumSets([x = x](Two<V> sums, const Point<V>& p, int64_t at, int64_t lanes) JAX_DEVOPS_INLINED {
      const V d = Load(x + at, lanes) - p.pivot;
      return Two<V>{sums.first + d, Fma(d, d, sums.second)};
    });
    AverageSets();
  }

  // `p` with the numbers of a row, or of a vector of columns.
  template <bool kRow>
  JAX_DEVOPS_SIMD Point<V> With(Point<V> p, int64_t line, int64_t lanes = kLanes<T>) const {
    const auto read = [](const C* from, int64_t count = kLanes<T>)
                          JAX_DEVOPS_INLINED { return kRow ? Splat(*from) : Load(from, count); };
    if constexpr (kRow == kRowSets) {
      p.pivot = read(pivot + line), p.factor = read(factor + line), p.shift = read(shift + line);
      p.means = {read(means.first + line), read(means.second + line)};
    }
    if constexpr (kRow == kRowChannels) {
      p.scale = read(scale.At(line), lanes), p.bias = read(bias.At(line), lanes);
    }
    return p;
  }

  // Calls body(top, bottom) on ranges of rows, cut at multiples of `unit`.
  template <class Body>
  void ShareRows(int64_t unit, const Body& body) const {
    if (pool.threads == 1) return body(0, rows);
    ParallelRanges(pool, CeilDiv(rows, unit), kPassCost * unit * columns,
                   [&](int64_t begin, int64_t end) { body(begin * unit, Min(rows, end * unit)); });
  }

  template <class Add>
  JAX_DEVOPS_SIMD Two<V> SumRow(int64_t row, const Add& add) const {
    constexpr int kChains = 4;  // Enough to hide an addition's latency.
    const Point<V> of_row = With<true>(Point<V>{}, row);
    const auto more = [&](Two<V> sums, int64_t i, int64_t lanes = kLanes<T>) JAX_DEVOPS_INLINED {
      return add(sums, With<false>(of_row, i, lanes), row * stride + i, lanes);
    };
    Two<V> total{};
    int64_t i = 0;
    while (i + kChains * kLanes<T> <= columns) {
      Two<V> sums[kChains] = {};
      const int64_t last = Min(columns, i + kChunkColumns) - kChains * kLanes<T>;
      for (; i <= last; i += kChains * kLanes<T>) {
#pragma GCC unroll 4
        for (int k = 0; k < kChains; ++k) sums[k] = more(sums[k], i + k * kLanes<T>);
      }
      total = total + ((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
#pragma GCC unroll 1
    for (; i + kLanes<T> <= columns; i += kLanes<T>) total = more(total, i);
    if (i == columns) return total;
    const Two<V> all = more(total, i, columns - i);
    const auto inside = FirstLanes<T>(columns - i);
    return {inside ? all.first : total.first, inside ? all.second : total.second};
  }

  template <class Add>
  [[gnu::noinline]] void SumRows(int64_t top, int64_t bottom, Two<C*> totals, Add add) const {
    for (; top < bottom; top += kLanes<T>) {
      const int64_t count = Min<int64_t>(bottom - top, kLanes<T>);
      V first[kLanes<T>], second[kLanes<T>];
#pragma GCC unroll 1
      for (int i = 0; i < kLanes<T>; ++i) {
        const Two<V> sums = i < count ? SumRow(top + i, add) : Two<V>{};
        first[i] = sums.first, second[i] = sums.second;
      }
      Store(totals.first + top, Load(totals.first + top, count) + ReduceEach<Plus>(first), count);
      Store(totals.second + top, Load(totals.second + top, count) + ReduceEach<Plus>(second),
            count);
    }
  }

  template <class Add>
  [[gnu::noinline]] void SumColumns(int64_t top, int64_t bottom, Two<C*> totals, Add add) const {
    const Tile t = *this;
    for (; top < bottom; top += kBlockRows) {
      const int64_t end = Min(bottom, top + kBlockRows);
      ForEachVector<T>(t.columns, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
        const Point<V> of_column = t.template With<false>(Point<V>{}, i, lanes);
        Two<V> sums{};
        for (int64_t row = top; row < end; ++row) {
          const int64_t at = row * t.stride + i;
          if (!kRowSets) __builtin_prefetch(t.x + at + kBlockRows * t.stride);
          sums = add(sums, t.template With<true>(of_column, row), at, lanes);
        }
        Store(totals.first + i, Load(totals.first + i) + sums.first);
        Store(totals.second + i, Load(totals.second + i) + sums.second);
      });
    }
  }

  template <class Value>
  [[gnu::noinline]] void WriteRows(int64_t top, int64_t bottom, Value value) const {
    const Tile t = *this;
    const auto write = [&](const Point<V>& p, int64_t at, int64_t lanes) JAX_DEVOPS_INLINED {
      __builtin_prefetch(t.x + at + t.ahead, 0, 2);
      Store(t.out + at, value(p, at, lanes), lanes);
    };
    if constexpr (kRowSets) {
      for (int64_t row = top; row < bottom; ++row) {
        const Point<V> of_row = t.template With<true>(Point<V>{}, row);
        ForEachVector<T>(t.columns, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
          write(t.template With<false>(of_row, i, lanes), row * t.stride + i, lanes);
        });
      }
    } else {
      for (; top < bottom; top += kBlockRows) {
        const int64_t end = Min(bottom, top + kBlockRows);
        ForEachVector<T>(t.columns, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
          const Point<V> of_column = t.template With<false>(Point<V>{}, i, lanes);
          for (int64_t row = top; row < end; ++row) {
            write(t.template With<true>(of_column, row), row * t.stride + i, lanes);
          }
        });
      }
    }
  }
};

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::norms
