// The work of attention's gradient on one head: a set of keys, with the queries of all examples
// that share it, one example after the other.
#pragma once

#include "cpu/kernels/attention/tile.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention {

// About a hundred queries: deep enough for the sums into dk and dv, and still within L2.
template <class C>
constexpr int64_t kPanelTiles = Clamp<int64_t>(128 / kTileRows<C>, 1, 4);
template <class C>
constexpr int64_t kPanelRows = kPanelTiles<C> * kTileRows<C>;

// Every `step`-th panel of queries or block of keys, from `first` on.
struct Stripe {
  int64_t first = 0, step = 1;
};

// Where a head's dk and dv are summed. Either is null if it is not asked for.
template <class C>
struct KeySums {
  Lines<C> dk, dv;
};

template <class C>
struct GradientTask {
  const ops::AttentionGrad& op;
  int64_t head;
  Stripe panels, blocks;
  // Whether to write what belongs to the panels' queries: their statistics, dq and their rows of
  // dbias. That takes all the blocks.
  bool for_queries;
  // Whether to write the panels' sums for the blocks' keys: `sums`, and a dbias that has one row.
  bool for_keys;
  KeySums<C> sums;
};

template <class C>
void Differentiate(const GradientTask<C>& task);

// to += factor * from, where `from` has whole vectors.
template <class C>
void AddRows(Lines<C> to, Lines<C> from, int64_t rows, int64_t width, C factor) {
  for (int64_t r = 0; r < rows; ++r) {
    ForEachVector<C>(width, [&](int64_t d, int64_t lanes) JAX_DEVOPS_INLINED {
      Store(to[r] + d, Fma(Load(from[r] + d), Splat(factor), Load(to[r] + d, lanes)), lanes);
    });
  }
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention
