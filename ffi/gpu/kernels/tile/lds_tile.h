#pragma once

#include "gpu/device/pack.h"

namespace jax_devops::gpu::tile {

// A row-major tile in shared memory. Its rows are an odd number of 16-byte packs apart, so any
// eight in a row start in different banks, and every fragment is at a fixed offset from one
// address.
template <class T, int kRows, int kWidth>
struct alignas(16) LdsTile {
  static_assert(kWidth % (2 * kPackSize<T>) == 0);
  using Element = T;
  static constexpr int kPitch = kWidth + kPackSize<T>;

  JAX_DEVOPS_DEVICE T* At(int row, int column) { return data + row * kPitch + column; }
  JAX_DEVOPS_DEVICE const T* At(int row, int column) const { return data + row * kPitch + column; }

  T data[kRows * kPitch];
};

}  // namespace jax_devops::gpu::tile
