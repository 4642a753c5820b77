// Fits a Batch, of up to twelve axes, to operators that take only a few.
#pragma once

#include <algorithm>

#include "ascend/cann/array.h"
#include "core/batch.h"

namespace jax_devops::ascend {

// The innermost axes of a batch, at one position of the others.
template <int N>
struct Chunk {
  const Batch<N>& batch;
  int first_axis;
  typename Batch<N>::Offsets offsets;

  Dims dims() const { return {batch.dims + first_axis, batch.dims + batch.rank}; }

  // One of the batch's arrays: these axes, then those of an example. An axis with stride 0 gets
  // size 1.
  Array Of(int array, const void* data, Dtype dtype, const Dims& example_dims,
           const Dims& example_strides) const {
    const Dims strides(batch.strides[array] + first_axis, batch.strides[array] + batch.rank);
    return Array{data, dtype, Joined(dims(), example_dims), Joined(strides, example_strides),
                 offsets[array]}
        .Unrepeated();
  }
};

template <int N, class Body>
void ForEachChunk(const Batch<N>& batch, int max_rank, Body body) {
  Chunk<N> chunk{batch, std::max(batch.rank - max_rank, 0), {}};
  const int64_t size = Product(chunk.dims());
  for (int64_t index = 0; index < batch.count; index += size) {
    chunk.offsets = batch.At(index);
    body(chunk);
  }
}

}  // namespace jax_devops::ascend
