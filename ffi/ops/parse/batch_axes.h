// Builds a Batch from the batch axes of a call's buffers.
#pragma once

#include <algorithm>
#include <array>

#include "core/batch.h"
#include "core/call.h"
#include "core/error.h"

namespace jax_devops::ops {

// The first `leading` axes of a buffer, less axis `skipped`. No buffer stands for an absent
// operand.
struct BatchAxes {
  const Buffer* buffer = nullptr;
  int leading = 0;
  int skipped = INT32_MAX;
  bool broadcasts = true;

  int rank() const { return leading - (skipped < leading); }
  int Axis(int index) const { return index + (index >= skipped); }
  int64_t size(int index) const { return buffer->dim(Axis(index)); }
  int64_t stride(int index) const {
    return buffer && size(index) != 1 ? buffer->after(Axis(index)).count() : 0;
  }
  // For a result: every example needs memory of its own.
  BatchAxes Full() const { return {buffer, leading, skipped, false}; }
};

// All axes but the last `core_rank`.
inline BatchAxes Leading(const Buffer& buffer, int core_rank) {
  return {&buffer, buffer.rank() - core_rank};
}

// The same, less the negative axis `skipped`.
inline BatchAxes Leading(const Buffer& buffer, int core_rank, int skipped) {
  return {&buffer, buffer.rank() - core_rank, buffer.Index(skipped)};
}

// Checks that `axes` match those of `full`, or broadcast to them where they may.
inline void RequireBatch(const BatchAxes& axes, const BatchAxes& full) {
  bool fits = axes.rank() == full.rank();
  for (int i = 0; fits && i < full.rank(); ++i) {
    fits = axes.size(i) == full.size(i) || (axes.broadcasts && axes.size(i) == 1);
  }
  Require(fits, "the batch axes of ", axes.buffer->name, " ", axes.buffer->shape,
          " do not match those of ", full.buffer->name, " ", full.buffer->shape);
}

// Loops over the axes of `full`. Neighbours that every array walks as one are merged.
template <int N>
Batch<N> MakeBatch(const std::array<BatchAxes, N>& arrays, const BatchAxes& full) {
  for (const BatchAxes& axes : arrays) {
    if (axes.buffer) RequireBatch(axes, full);
  }
  Batch<N> batch;
  for (int i = 0; i < full.rank(); ++i) {
    const int64_t size = full.size(i);
    if (size == 1) continue;
    batch.count *= size;
    bool merges = batch.rank > 0;
    for (int array = 0; merges && array < N; ++array) {
      merges = batch.strides[array][batch.rank - 1] == arrays[array].stride(i) * size;
    }
    if (!merges) {
      Require(batch.rank < kMaxBatchRank, "at most ", kMaxBatchRank,
              " batch axes may broadcast differently, got shape ", full.buffer->shape);
      batch.dims[batch.rank++] = 1;
    }
    batch.dims[batch.rank - 1] *= size;
    for (int array = 0; array < N; ++array)
      batch.strides[array][batch.rank - 1] = arrays[array].stride(i);
  }
  return batch;
}

// The stride of `array` along the innermost batch axis.
template <int N>
int64_t InnerStride(const Batch<N>& batch, int array) {
  return batch.rank ? batch.strides[array][batch.rank - 1] : 0;
}

// If the innermost batch axis has these strides, removes it and returns its size; otherwise 1.
template <int N>
int64_t FoldInner(Batch<N>& batch, const std::array<int64_t, size_t{N}>& strides) {
  if (batch.rank == 0 || batch.count == 0) return 1;
  for (int array = 0; array < N; ++array) {
    if (InnerStride(batch, array) != strides[array]) return 1;
  }
  const int64_t size = batch.dims[--batch.rank];
  batch.count /= size;
  for (auto& each : batch.strides) each[batch.rank] = 0;
  return size;
}

}  // namespace jax_devops::ops
