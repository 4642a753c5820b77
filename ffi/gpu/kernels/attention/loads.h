// How the rows that a block owns and the tiles that it streams reach LDS.
#pragma once

#include "gpu/kernels/attention/block.h"
#include "gpu/kernels/tile/staging.h"

namespace jax_devops::gpu::attention {

template <class T>
struct Matrix {
  JAX_DEVOPS_DEVICE Matrix(const T* first, int64_t row_stride, int64_t width)
      : data(first), stride(row_stride), features(width) {}

  const T* data;
  uint32_t stride;
  int features;

  JAX_DEVOPS_DEVICE const T* Row(uint32_t row) const { return data + uint64_t{row} * stride; }
};

// Copies the rows at `row_at(row)`, whatever their alignment, and fills the rest with zeros.
template <class T, int kRows, int kWidth, class RowAt>
JAX_DEVOPS_DEVICE void GatherElements(tile::LdsTile<T, kRows, kWidth>& to, RowAt row_at, int rows,
                                      int features) {
  constexpr unsigned kRowPacks = kWidth / kPackSize<T>;
  const int column = ThreadIndex() % kRowPacks * kPackSize<T>;
#pragma nounroll
  for (int row = ThreadIndex() / kRowPacks; row < kRows; row += kThreads / kRowPacks) {
    const int last = features - 1 - column + UnhoistableZero(Max(rows, row));
    Pack<T> pack{};
    if (row < rows && last >= 0) {
      const T* from = row_at(row) + column;
      Unrolled<kPackSize<T>>([&](int i) {
        const T element = from[Min<unsigned>(i, last)];
        pack[i] = i <= last ? element : T(0);
      });
    }
    StorePack(to.At(row, column), pack);
  }
}

// The same, but it only starts the copy of rows that are aligned.
template <class T, int kRows, int kWidth, class RowAt>
JAX_DEVOPS_DEVICE void Gather(tile::LdsTile<T, kRows, kWidth>& to, RowAt row_at, int rows,
                              int features, bool aligned) {
  if (!aligned) return GatherElements(to, row_at, rows, features);
  constexpr unsigned kRowPacks = kWidth / kPackSize<T>;
  constexpr int kStep = kThreads / kRowPacks, kInFlight = Max(1, Min(kRows / kStep, 4));
  const int column = ThreadIndex() % kRowPacks * kPackSize<T>;
#pragma nounroll
  for (int first = ThreadIndex() / kRowPacks; first < kRows; first += kInFlight * kStep) {
    tile::PackCopy copies[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first + i * kStep;
      copies[i].Start(to.At(row, column), row_at(row) + column, row < rows && column < features);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) copies[i].Finish(to.At(first + i * kStep, column));
  }
}

// Streams the tiles of two matrices in turn, each loaded while the block works on the one before:
// Request(0), then Receive(0), Request(1), work, Receive(1), Request(0), work, and so on.
// Rows from `end` on become zeros.
template <class T, Blocking B>
struct Pipeline {
  static_assert((B.slots == 2) == tile::kAsyncCopies);
  const Matrix<T> (&matrices)[2];
  int end;
  bool aligned;
  tile::Stager<T, B.tile, B.width, kThreads> stager = {};

  JAX_DEVOPS_DEVICE void Request(int matrix, int first) {
    if (!aligned) return;
    const Matrix<T>& from = matrices[matrix];
    stager.Start(Shared<T, B>::slot(matrix), from.Row(first), from.stride + UnhoistableZero(first),
                 end - first, from.features, true);
  }

  JAX_DEVOPS_DEVICE const auto& Receive(int matrix, int first) {
    auto& slot = Shared<T, B>::slot(matrix);
    if constexpr (B.slots == 1) Barrier();
    if (aligned) {
      stager.Finish(slot);
    } else {
      const Matrix<T>& from = matrices[matrix];
      GatherElements(
          slot, [&](int row) { return from.Row(first + row); }, end - first, from.features);
    }
    tile::CommitCopies();
    tile::AwaitCopies<0>();
    Barrier();
    return slot;
  }
};

// The rows that a block owns of operand kIndex, as A operands. Load them before the pipeline
// starts; they are ready after its first Receive.
template <class T, Blocking B, int kIndex>
class OwnedRows {
 public:
  template <class RowAt>
  JAX_DEVOPS_DEVICE void Load(RowAt row_at, int rows, int features, bool aligned) {
    if constexpr (!B.resident) {
      Gather(Shared<T, B>::owned(kIndex), row_at, rows, features, aligned);
    } else {
      // They pass through a slot in pieces, so that they take no LDS of their own.
      auto& slot = Shared<T, B>::slot(0);
#pragma nounroll
      for (int first = 0; first < B.rows(); first += B.tile) {
        Gather(slot, [&](int row) { return row_at(first + row); }, rows - first, features, aligned);
        tile::CommitCopies();
        tile::AwaitCopies<0>();
        Barrier();
#pragma unroll
        for (int m = 0; m < B.fragments; ++m) {
          const unsigned row = first_row_ + m * kFragment - first;
          if (row >= B.tile) continue;
#pragma unroll
          for (int step = 0; step < kSteps; ++step) {
            operands_[m][step] = tile::LoadA<tile::Major::kDepth>(slot, row, step * kFragment);
          }
        }
        Barrier();
      }
    }
  }

  JAX_DEVOPS_DEVICE tile::OperandA<T> At(int fragment, int k) const {
    if constexpr (B.resident) return operands_[fragment][k / kFragment];
    return tile::LoadA<tile::Major::kDepth>(Shared<T, B>::owned(kIndex),
                                            first_row_ + fragment * kFragment, k);
  }

 private:
  static constexpr int kSteps = B.resident ? B.width / kFragment : 1;
  tile::OperandA<T> operands_[B.fragments][kSteps];
  int first_row_ = WaveTile<B>().row;
};

}  // namespace jax_devops::gpu::attention
