// Windows along one axis of one channel, such as global ones with channels first: each lane takes a
// tap, and the lanes of many windows are merged together.
#pragma once

#include "cpu/kernels/pooling/partial.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling {

// As ReduceEach.
template <class P, int kBlock = kLanesOf<typename P::V> / 2>
JAX_DEVOPS_SIMD P MergeEach(P* rows) {
#pragma GCC unroll 8
  for (int i = 0; i < kBlock; ++i) {
    const P a = rows[i], b = rows[i + kBlock];
    rows[i] = P::template Shuffled<lanes::Blocks<kBlock, 0>>(a, b);
    rows[i].Merge(P::template Shuffled<lanes::Blocks<kBlock, 1>>(a, b));
  }
  if constexpr (kBlock > 1) return MergeEach<P, kBlock / 2>(rows);
  return rows[0];
}

// Of `count` pixels, the first of which is tap `tap`.
template <class T, Reduction kKind>
JAX_DEVOPS_SIMD Partial<Compute<T>, kKind> ReducePixels(const T* x, int64_t count, int64_t tap) {
  using P = Partial<Compute<T>, kKind>;
  constexpr int64_t kFour = 4 * kLanes<T>, kAhead = 4096 / sizeof(T);
  const auto term = [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
    PrefetchLater(x + i + kAhead);
    return P{Load(x + i, lanes), BitCast<typename P::Taps>(LaneIndex<T>())}.Shifted(tap + i);
  };
  const int64_t whole = count - uint64_t(count) % kLanes<T>;
  P total = term(whole, uint64_t(count) % kLanes<T>).Only(FirstLanes<T>(count - whole));
  int64_t i = 0;
  if (count >= kFour) {
    P parts[4];
    Reduce(parts, {0, count / kFour}, [&](int64_t four, int n) JAX_DEVOPS_INLINED {
      return term(four * kFour + n * kLanes<T>, kLanes<T>);
    });
    for (const P& part : parts) total.Merge(part);
    i = count / kFour * kFour;
  }
  for (; i < whole; i += kLanes<T>) total.Merge(term(i, kLanes<T>));
  return total;
}

template <class T, Reduction kKind>
void PoolLongWindows(const Problem& p, const Pool& pool) {
  using C = Compute<T>;
  using P = Partial<C, kKind>;
  const double cost = 1 + StreamNanoseconds(sizeof(C) * Min(p.w.kernel, p.w.input));
  ParallelRanges(pool, p.planes * p.w.output, cost, [&](int64_t begin, int64_t end) {
    const Results<T, kKind> results{static_cast<T*>(p.y), p.argmax};
    const Axis w = p.w;
    const bool is_cut = ReadsPadding(w);
    // Small global windows have a loop of their own, out of which nearly all can be hoisted.
    const bool is_short = !is_cut && w.output == 1 && w.kernel < 4 * kLanes<T>;
    const T* plane = static_cast<const T*>(p.x) + begin / w.output * w.input;
    int64_t window = begin % w.output;
    P windows[kLanes<T>];
    Vec<C> sizes = Splat(static_cast<C>(w.kernel));
    for (int64_t first = begin; first < end; first += kLanes<T>) {
      const int64_t count = Min<int64_t>(kLanes<T>, end - first);
      for (int64_t i = 0; is_short && i < count; ++i, plane += w.input) {
        windows[i] = ReducePixels<T, kKind>(plane, uint64_t(w.kernel) % (4 * kLanes<T>), 0);
      }
      for (int64_t i = 0; !is_short && i < count; ++i) {
        const int64_t start = Start(w, window);
        const Span span = is_cut ? PixelsOf(w, window) : Span{start, start + w.kernel};
        windows[i] = ReducePixels<T, kKind>(plane + span.begin, span.size(), span.begin - start);
        if (kKind == kSum && !p.count_padding) sizes[i] = static_cast<C>(span.size());
        if (++window == w.output) window = 0, plane += w.input;
      }
      results.Put(first, MergeEach(windows), 1 / sizes, count);
    }
  });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling
