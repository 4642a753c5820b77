// What a pool knows of some of a window's taps, for a vector of windows.
#pragma once

#include "cpu/kernels/pooling/geometry.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling {

enum Reduction { kSum, kMax, kArgmax };

template <class C, Reduction kKind>
struct Partial {
  using V = Vec<C>;
  using Taps = BitsOf<V>;
  using Tap = LaneOf<Taps>;
  // Stays above every tap when one is added to it, so padding loses even a tie.
  static constexpr Tap kNoTap = Tap{1} << (8 * sizeof(Tap) - 1);

  // As they stand, those of no tap.
  V value = Splat(kKind == kSum ? 0 : -kInfinity<C>);
  Taps tap = Splat(kNoTap);  // Only kArgmax uses it.

  JAX_DEVOPS_SIMD static auto Beats(V a, V b) { return ~(a <= b) & (b == b); }

  // For taps that come after all of these.
  JAX_DEVOPS_SIMD void Append(Partial later) {
    if constexpr (kKind == kSum) value += later.value;
    if constexpr (kKind == kMax) {
      // A mask's bits make a NaN, and Max keeps one that is there.
      value =
          BitCast<V>(BitCast<IntsOf<V>>(Max(later.value, value)) | (later.value != later.value));
    }
    if constexpr (kKind == kArgmax) Take(Beats(later.value, value), later);
  }

  // For any other taps.
  JAX_DEVOPS_SIMD void Merge(Partial other) {
    if constexpr (kKind != kArgmax) return Append(other);
    Take(Beats(other.value, value) | (~Beats(value, other.value) & (other.tap < tap)), other);
  }

  JAX_DEVOPS_SIMD void Take(IntsOf<V> lanes, Partial other) {
    value = lanes ? other.value : value;
    tap = lanes ? other.tap : tap;
  }

  // The other lanes hold no tap.
  JAX_DEVOPS_SIMD Partial Only(IntsOf<V> lanes) const {
    Partial kept;
    kept.Take(lanes, *this);
    return kept;
  }

  JAX_DEVOPS_SIMD Partial Shifted(int64_t taps) const { return {value, tap + Tap(taps)}; }

  template <auto source>
  JAX_DEVOPS_SIMD static Partial Shuffled(Partial a, Partial b) {
    return {Shuffle<source>(a.value, b.value), Shuffle<source>(a.tap, b.tap)};
  }
};

// totals[n] = the merger of term(t, n) for each t in `span`.
template <class P, int N, class Term>
JAX_DEVOPS_SIMD void Reduce(P (&totals)[N], Span span, const Term& term) {
  constexpr int64_t kBlock = 256;  // A sum restarts this often, to keep its rounding error small.
  for (int n = 0; n < N; ++n) totals[n] = P{};
  for (int64_t first = span.begin; first < span.end; first += kBlock) {
    P parts[N];
    for (int n = 0; n < N; ++n) parts[n] = term(first, n);
    for (int64_t t = first + 1; t < Min(first + kBlock, span.end); ++t) {
      for (int n = 0; n < N; ++n) parts[n].Merge(term(t, n));
    }
    if (first > span.begin) [[unlikely]] {
      for (int n = 0; n < N; ++n) parts[n].Merge(totals[n]);
    }
    for (int n = 0; n < N; ++n) totals[n] = parts[n];
  }
}

struct Problem : ops::PoolPlanes {
  const void* x;
  void* y;
  int32_t* argmax = nullptr;
  bool count_padding = true;
};

// Writes the results of a Problem. Sums are scaled first.
template <class T, Reduction kKind>
struct Results {
  T* values;
  int32_t* argmax;

  template <class Scale>
  JAX_DEVOPS_SIMD void Put(int64_t at, Partial<Compute<T>, kKind> p, Scale scale,
                           int64_t lanes) const {
    PrefetchAhead(values + at);
    Store(values + at, kKind == kSum ? p.value * scale : p.value, lanes);
    if constexpr (kKind == kArgmax) {
      PrefetchAhead(argmax + at);
      using Ints = IntsOf<Vec<T>>;
      const auto taps =
          __builtin_convertvector(Max(BitCast<Ints>(p.tap), Ints{} - 1), Pack<int32_t, kLanes<T>>);
      if constexpr (sizeof(taps) == sizeof(Floats)) {
        Store(reinterpret_cast<float*>(argmax + at), BitCast<Floats>(taps), lanes);
      } else {
        lanes >= kLanes<T> ? StorePack(argmax + at, taps) : StoreLanes(argmax + at, taps, lanes);
      }
    }
  }
};

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling
