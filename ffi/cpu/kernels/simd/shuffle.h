// Moves between lanes: reductions and transposes.
#pragma once

#include "cpu/kernels/simd/portable.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

template <auto source, class V, int... i>
JAX_DEVOPS_SIMD V ShuffleLanes(V a, V b, std::integer_sequence<int, i...>) {
  return __builtin_shufflevector(a, b, source(i, sizeof...(i))...);
}

// Lane i of the result is lane source(i, lanes) of a and b laid end to end.
template <auto source, class V>
JAX_DEVOPS_SIMD V Shuffle(V a, V b) {
  return ShuffleLanes<source>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

namespace lanes {

// Every second lane of a and then of b, from lane kFirst on.
template <int kFirst>
constexpr int Alternate(int i, int) {
  return 2 * i + kFirst;
}

template <int kDistance>
constexpr int Partner(int i, int) {
  return i ^ kDistance;
}

// The even (kOdd = 0) or odd blocks of kBlock lanes, from a and b in turn.
template <int kBlock, int kOdd>
constexpr int Blocks(int i, int n) {
  return (i & kBlock ? n + i - kBlock : i) + kOdd * kBlock;
}

// The low (kHigh = 0) or high half of each group of four lanes, from a and b in turn.
template <int kHigh>
constexpr int ZipFours(int i, int n) {
  return i / 4 * 4 + i % 4 / 2 + 2 * kHigh + i % 2 * n;
}

}  // namespace lanes

struct Plus {
  template <class V>
  JAX_DEVOPS_SIMD V operator()(V a, V b) const {
    return a + b;
  }
};

// May drop a NaN.
struct Larger {
  template <class V>
  JAX_DEVOPS_SIMD V operator()(V a, V b) const {
    return Max(a, b);
  }
};

// Combines all lanes, and leaves the result in each.
template <class Combine, class V, int kDistance = kLanesOf<V> / 2>
JAX_DEVOPS_SIMD V AcrossLanes(V x) {
  x = Combine{}(x, Shuffle<lanes::Partner<kDistance>>(x, x));
  if constexpr (kDistance > 1) return AcrossLanes<Combine, V, kDistance / 2>(x);
  return x;
}

template <class V>
JAX_DEVOPS_SIMD LaneOf<V> ReduceSum(V x) {
  return AcrossLanes<Plus>(x)[0];
}

template <class V>
JAX_DEVOPS_SIMD LaneOf<V> ReduceMax(V x) {
  return AcrossLanes<Larger>(x)[0];
}

// Lane i of the result combines all lanes of rows[i], for as many rows as lanes. Clobbers `rows`.
template <class Combine, class V, int kBlock = kLanesOf<V> / 2>
JAX_DEVOPS_SIMD V ReduceEach(V* rows) {
#pragma GCC unroll 8
  for (int i = 0; i < kBlock; ++i) {
    rows[i] = Combine{}(Shuffle<lanes::Blocks<kBlock, 0>>(rows[i], rows[i + kBlock]),
                        Shuffle<lanes::Blocks<kBlock, 1>>(rows[i], rows[i + kBlock]));
  }
  if constexpr (kBlock > 1) return ReduceEach<Combine, V, kBlock / 2>(rows);
  return rows[0];
}

// Transposes as many rows as lanes, in place, by swapping ever smaller off-diagonal blocks.
template <class V, int kBlock = kLanesOf<V> / 2>
JAX_DEVOPS_SIMD void Transpose(V* rows) {
  if constexpr (kBlock == 2 && sizeof(LaneOf<V>) == 4) {
    // The last two steps as zips, which are single instructions everywhere.
#pragma GCC unroll 4
    for (int i = 0; i < kLanesOf<V>; i += 4) {
      const V a = Shuffle<lanes::ZipFours<0>>(rows[i], rows[i + 2]);
      const V b = Shuffle<lanes::ZipFours<1>>(rows[i], rows[i + 2]);
      const V c = Shuffle<lanes::ZipFours<0>>(rows[i + 1], rows[i + 3]);
      const V d = Shuffle<lanes::ZipFours<1>>(rows[i + 1], rows[i + 3]);
      rows[i] = Shuffle<lanes::ZipFours<0>>(a, c);
      rows[i + 1] = Shuffle<lanes::ZipFours<1>>(a, c);
      rows[i + 2] = Shuffle<lanes::ZipFours<0>>(b, d);
      rows[i + 3] = Shuffle<lanes::ZipFours<1>>(b, d);
    }
  } else {
#pragma GCC unroll 16
    for (int i = 0; i < kLanesOf<V>; ++i) {
      if (i & kBlock) continue;
      const V a = rows[i], b = rows[i + kBlock];
      rows[i] = Shuffle<lanes::Blocks<kBlock, 0>>(a, b);
      rows[i + kBlock] = Shuffle<lanes::Blocks<kBlock, 1>>(a, b);
    }
    if constexpr (kBlock > 1) Transpose<V, kBlock / 2>(rows);
  }
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
