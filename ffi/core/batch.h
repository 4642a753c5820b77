#pragma once

#include <stdint.h>

#include "core/inline.h"

namespace jax_devops {

// Room for cross's eight axes under four levels of vmap. Neighbouring axes that broadcast alike
// count once, so most calls have rank 0 or 1.
inline constexpr int kMaxBatchRank = 12;

// A loop nest over N arrays. Strides count elements, and a stride of 0 broadcasts. Axes of size 1
// are dropped; the last axis is the fastest.
template <int N>
struct Batch {
  struct Offsets {
    int64_t of[N];
    JAX_DEVOPS_INLINE int64_t operator[](int array) const { return of[array]; }
  };

  int rank = 0;
  int64_t count = 1;  // The product of dims.
  int64_t dims[kMaxBatchRank] = {};
  int64_t strides[N][kMaxBatchRank] = {};

  // Where example `index` starts in each array, for 0 <= index < count.
  JAX_DEVOPS_INLINE Offsets At(int64_t index) const {
    Offsets offsets{};
    for (int axis = rank - 1; axis > 0; --axis) {
      const int64_t position = index % dims[axis];
      index /= dims[axis];
      for (int array = 0; array < N; ++array) offsets.of[array] += position * strides[array][axis];
    }
    for (int array = 0; array < N; ++array) offsets.of[array] += index * strides[array][0];
    return offsets;
  }
};

}  // namespace jax_devops
