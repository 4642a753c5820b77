// 3x3 windows around each pixel of one channel, in one pass. The result lies as x does, so vectors
// run on through all rows and planes, however short those are.
#pragma once

#include "cpu/kernels/pooling/partial.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling {

inline bool FitsNeighbours(const Problem& p) {
  const auto fits = [](const Axis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.pad == 1 && axis.output == axis.input;
  };
  return p.channels == 1 && IsUnit(p.d) && fits(p.h) && fits(p.w) &&
         p.h.input * p.w.input < int64_t{1} << 31;
}

// The vector that starts at lane kFirst of a, or as far before b if that is negative.
template <int kFirst>
constexpr int From(int i, int n) {
  return i + (kFirst < 0 ? n + kFirst : kFirst);
}

// Each lane's index modulo a period, from one vector to the next.
template <class C>
struct Cycle {
  using Places = BitsOf<Vec<C>>;
  Places at{};
  LaneOf<Places> period, step;

  Cycle(int64_t first, int64_t length) : period(length), step(kLanes<C> % length) {
    for (int64_t i = 0, place = first % length; i < kLanes<C>; ++i) {
      at[i] = place;
      if (++place == length) place = 0;
    }
  }
  JAX_DEVOPS_SIMD void Advance() { at = Min(at + step, at + step - period); }
};

template <class T, Reduction kKind>
void PoolNeighbours(const Problem& p, const Pool& pool) {
  using C = Compute<T>;
  using P = Partial<C, kKind>;
  using Tap = typename P::Tap;
  constexpr int64_t kStep = kLanes<T>;
  const int64_t area = p.h.input * p.w.input, size = p.planes * area;
  const double cost = StreamNanoseconds(2 * sizeof(C) * kStep);
  ParallelRanges(pool, CeilDiv(size, kStep), cost, [&, size](int64_t begin, int64_t end) {
    const T* x = static_cast<const T*>(p.x);
    const Results<T, kKind> results{static_cast<T*>(p.y), p.argmax};
    const int64_t width = p.w.input;
    const bool counts = kKind == kSum && !p.count_padding;
    Cycle<C> in_plane(Max(begin - 1, 0) * kStep, area), in_row(begin * kStep, width);
    const Tap last_row = area - width;
    const auto read = [&](int64_t at, Tap tap, bool is_inside) JAX_DEVOPS_INLINED {
      if (is_inside || (at >= 0 && at + kStep <= size)) return P{Load(x + at), Splat(tap)};
      T some[kStep] = {};
      for (int64_t i = Max(at, 0); i < Min(at + kStep, size); ++i) some[i - at] = x[i];
      return P{Load(some), Splat(tap)};
    };
    const auto count = [](auto before, auto after) JAX_DEVOPS_INLINED {
      return (before ? Splat(C{2}) : Splat(C{1})) + (after ? Splat(C{1}) : Vec<C>{});
    };
    P previous, present, next;
    Vec<C> rows{}, next_rows{};
    // Folds the columns of the vector at `at`, which must follow the last one.
    const auto fold = [&](int64_t at, bool is_inside) JAX_DEVOPS_INLINED {
      const auto above = in_plane.at >= Tap(width), below = in_plane.at < last_row;
      previous = present, present = next, rows = next_rows, next_rows = count(above, below);
      next = read(at, 3, is_inside);
      next.Merge(read(at - width, 0, is_inside).Only(above));
      next.Merge(read(at + width, 6, is_inside).Only(below));
      in_plane.Advance();
    };
    const auto put = [&](int64_t at, bool is_inside) JAX_DEVOPS_INLINED {
      PrefetchStream(x + at + width + 4096 / sizeof(T));
      fold(at + kStep, is_inside);
      const auto left = in_row.at > 0, right = in_row.at < Tap(width - 1);
      P total = present.Shifted(1);
      total.Merge(P::template Shuffled<From<-1>>(previous, present).Only(left));
      total.Merge(P::template Shuffled<From<1>>(present, next).Shifted(2).Only(right));
      const Vec<C> scale = counts ? 1 / (rows * count(left, right)) : Splat(1 / C{9});
      results.Put(at, total, scale, is_inside ? kStep : size - at);
      in_row.Advance();
    };
    for (int64_t i = Max(begin - 1, 0); i <= begin; ++i) fold(i * kStep, false);
    for (int64_t at = begin * kStep; at < end * kStep;) {
      const int64_t safe = at < width ? 0 : Min(end * kStep, size - width - 2 * kStep);
      for (; at < safe; at += kStep) put(at, true);
      if (at < end * kStep) put(at, false), at += kStep;
    }
  });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling
