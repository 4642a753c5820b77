// One example of an attention call: its operands, and which keys each query may see.
#pragma once

#include "gpu/device/math.h"
#include "gpu/device/pack.h"
#include "ops/attention.h"

namespace jax_devops::gpu::attention {

using Inputs = ops::AttentionInputs;

template <class Index>
JAX_DEVOPS_DEVICE Index Limit(Index x, Index low, Index high) {
  return Min(Max(x, low), high);
}

// `Index` counts queries and keys. The tiled kernels save registers with 32 bits; offsets have 64.
template <class Index>
struct KeyLimits {
  Index length;    // Keys from here on are never read.
  Index diagonal;  // Query i sees the keys j <= i + diagonal.

  // One past the last key that `query` may see.
  JAX_DEVOPS_DEVICE Index KeysEnd(Index query) const {
    return Limit<Index>(query + diagonal + 1, 0, length);
  }

  // The first query that may see `key`, or `queries` if none does.
  JAX_DEVOPS_DEVICE Index FirstQuery(Index key, Index queries) const {
    return key < length ? Limit<Index>(key - diagonal, 0, queries) : queries;
  }
};

template <class Index, class Offsets>
JAX_DEVOPS_DEVICE KeyLimits<Index> KeyLimitsOf(const Inputs& op, const Offsets& at) {
  const Index keys = op.keys;
  KeyLimits<Index> limits{keys, op.causal ? 0 : keys};
  if (op.kv_length)
    limits.length = Limit<Index>(Uniform(op.kv_length[at[Inputs::kKvLength]]), 0, keys);
  if (op.causal && op.q_offset) {
    limits.diagonal = Limit<Index>(Uniform(op.q_offset[at[Inputs::kQOffset]]), -op.queries, keys);
  }
  return limits;
}

template <class T, class Index = int>
struct Example : KeyLimits<Index> {
  const T* q;
  const T* k;
  const T* v;
  int64_t bias_at, mask_at;  // Where its bias and its mask start, in elements.

  template <class Offsets>
  JAX_DEVOPS_DEVICE Example(const Inputs& op, const Offsets& at)
      : KeyLimits<Index>(KeyLimitsOf<Index>(op, at)),
        q(static_cast<const T*>(op.q) + at[Inputs::kQ]),
        k(static_cast<const T*>(op.k) + at[Inputs::kK]),
        v(static_cast<const T*>(op.v) + at[Inputs::kV]),
        bias_at(at[Inputs::kBias]),
        mask_at(at[Inputs::kMask]) {}
};

// Scores are shifted by their maximum, but -inf less -inf would make an empty row NaN.
template <class C>
JAX_DEVOPS_DEVICE C Shift(C maximum) {
  return maximum == -kInfinity ? 0 : maximum;
}

}  // namespace jax_devops::gpu::attention
