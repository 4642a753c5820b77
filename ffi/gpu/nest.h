#pragma once

#include "core/batch.h"
#include "gpu/grid.h"

namespace jax_devops::gpu {

// A Batch whose divisions the host has prepared, cheap enough for every thread to walk.
template <int N>
struct Nest {
  using Offsets = typename Batch<N>::Offsets;
  struct Axis {
    WideDivisor size;
    int64_t strides[N] = {};
  };

  int inner_rank = 0;
  int64_t outer_strides[N] = {};
  Axis inner[kMaxBatchRank - 1];  // The fastest first.

  constexpr Nest() = default;
  constexpr explicit Nest(const Batch<N>& batch) {
    for (int array = 0; array < N; ++array) outer_strides[array] = batch.strides[array][0];
    for (int axis = batch.rank - 1; axis > 0; --axis, ++inner_rank) {
      inner[inner_rank].size = WideDivisor(batch.dims[axis]);
      for (int array = 0; array < N; ++array) {
        inner[inner_rank].strides[array] = batch.strides[array][axis];
      }
    }
  }

  JAX_DEVOPS_INLINE Offsets At(int64_t index) const {
    Offsets offsets{};
#if defined(__clang__)
#pragma nounroll
#endif
    for (int axis = 0; axis < inner_rank; ++axis) {
      const int64_t position = inner[axis].size.Peel(index);
      for (int array = 0; array < N; ++array) {
        offsets.of[array] += position * inner[axis].strides[array];
      }
    }
    for (int array = 0; array < N; ++array) offsets.of[array] += index * outer_strides[array];
    return offsets;
  }
};

}  // namespace jax_devops::gpu
