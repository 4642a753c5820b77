// Copies of a strided matrix from global memory to an LdsTile, in flight while a block computes.
#pragma once

#include "gpu/kernels/tile/instructions.h"
#include "gpu/kernels/tile/lds_tile.h"

namespace jax_devops::gpu::tile {

// Copies element by element, for addresses that allow nothing wider. The loop stays rolled, since
// it is compiled into every kernel; a few loads per turn hide some of their latency.
template <int kThreads, class T, int kRows, int kWidth>
JAX_DEVOPS_DEVICE void CopyElements(LdsTile<T, kRows, kWidth>& tile, const T* from,
                                    int64_t row_stride, int rows, int columns) {
  constexpr int kTurns = CeilDiv(kRows * kWidth, kThreads);
  constexpr int kInFlight = kTurns % 8 == 0 ? 8 : kTurns % 4 == 0 ? 4 : kTurns % 2 == 0 ? 2 : 1;
  const bool any = rows > 0 && columns > 0;
#pragma nounroll
  for (unsigned first = ThreadIndex(); first < kRows * kWidth; first += kInFlight * kThreads) {
    T values[kInFlight] = {};
    if (any) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = (first + i * kThreads) / kWidth, column = (first + i * kThreads) % kWidth;
        values[i] = from[Min(row, rows - 1) * row_stride + Min(column, columns - 1)];
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = (first + i * kThreads) / kWidth, column = (first + i * kThreads) % kWidth;
      if (kRows * kWidth % kThreads == 0 || row < kRows) {
        *tile.At(row, column) = row < rows && column < columns ? values[i] : T(0);
      }
    }
  }
}

// A block's copy of one tile: Start, then other work, then Finish, CommitCopies, AwaitCopies and a
// barrier. The tile must be free from Start on.
template <class T, int kRows, int kWidth, int kThreads>
class Stager {
 public:
  using Tile = LdsTile<T, kRows, kWidth>;

  // What lies beyond `rows` and `columns` becomes 0 and is not read. `aligned` says that `from`,
  // the stride and `columns` are all multiples of 16 bytes.
  JAX_DEVOPS_DEVICE void Start(Tile& tile, const T* from, int64_t row_stride, int rows, int columns,
                               bool aligned) {
    aligned_ = aligned;
    if (!aligned) return CopyElements<kThreads>(tile, from, row_stride, rows, columns);
    // One pointer and one bound serve all of a thread's packs, if they lie in one column.
    const T* pack = from + (Row(0) * row_stride + Column(0));
    const int rows_left = Column(0) < columns ? rows - Row(0) : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i, pack += kRowStep * row_stride) {
      if (!InTile(i)) continue;
      if constexpr (kRowStep != 0) {
        copies_[i].Start(tile.At(Row(i), Column(i)), pack, i * kRowStep < rows_left);
      } else {
        copies_[i].Start(tile.At(Row(i), Column(i)), from + (Row(i) * row_stride + Column(i)),
                         Row(i) < rows && Column(i) < columns);
      }
    }
  }

  JAX_DEVOPS_DEVICE void Finish(Tile& tile) const {
    if (!aligned_) return;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (InTile(i)) copies_[i].Finish(tile.At(Row(i), Column(i)));
    }
  }

 private:
  static constexpr unsigned kRowPacks = kWidth / kPackSize<T>;
  static constexpr int kCopies = CeilDiv(kRows * kRowPacks, kThreads);
  // Nonzero if all of a thread's packs lie in one column.
  static constexpr int kRowStep = kThreads % kRowPacks == 0 ? kThreads / kRowPacks : 0;

  JAX_DEVOPS_DEVICE static int Row(int i) {
    return kRowStep ? ThreadIndex() / kRowPacks + i * kRowStep
                    : (ThreadIndex() + i * kThreads) / kRowPacks;
  }
  JAX_DEVOPS_DEVICE static int Column(int i) {
    return (ThreadIndex() + (kRowStep ? 0 : i * kThreads)) % kRowPacks * kPackSize<T>;
  }
  JAX_DEVOPS_DEVICE static bool InTile(int i) {
    return (i + 1) * kThreads <= kRows * int{kRowPacks} || Row(i) < kRows;
  }

  PackCopy copies_[kCopies];
  bool aligned_;
};

}  // namespace jax_devops::gpu::tile
