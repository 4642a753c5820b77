// Loops and copies that the memory-bound kernels share.
#pragma once

#include "core/batch.h"
#include "cpu/kernels/simd/simd.h"
#include "cpu/kernels/tasks.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

// Elements per block: whole cache lines and whole vectors of any type.
constexpr int64_t kBlockElements = 64;

// ParallelRanges over elements, cut only between blocks.
template <class Body>
void ParallelElements(const Pool& pool, int64_t count, double nanoseconds, const Body& body) {
  ParallelRanges(pool, CeilDiv(count, kBlockElements), kBlockElements * nanoseconds,
                 [&](int64_t begin, int64_t end) {
                   body(begin * kBlockElements, Min(count, end * kBlockElements));
                 });
}

// Calls body(index, lanes) for each vector of [0, count). `lanes` is a constant but for the last.
template <class T, class Body>
JAX_DEVOPS_SIMD void ForEachVector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) body(i, kLanes<T>);
  if (i < count) body(i, count - i);
}

// For a stream that is about to pass `at`. The hardware's own prefetch stops at each page's end.
JAX_DEVOPS_SIMD void PrefetchAhead(const void* at) {
  constexpr int kDistance = 1024;
  __builtin_prefetch(static_cast<const char*>(at) + kDistance);
}

template <int N>
JAX_DEVOPS_SIMD int64_t InnerStride(const Batch<N>& batch, int array) {
  return batch.rank ? batch.strides[array][batch.rank - 1] : 0;
}

// Cuts examples [begin, end) into runs along the innermost axis: body(offsets, first, count).
template <int N, class Body>
JAX_DEVOPS_SIMD void ForEachRun(const Batch<N>& batch, int64_t begin, int64_t end,
                                const Body& body) {
  while (begin < end) {
    int64_t count = end - begin;
    if (batch.rank > 1) {
      const int64_t inner = batch.dims[batch.rank - 1];
      count = Min(count, inner - begin % inner);
    }
    body(batch.At(begin), begin, count);
    begin += count;
  }
}

// memcpy, without the call for short rows.
JAX_DEVOPS_SIMD void CopyBytes(void* to, const void* from, int64_t bytes) {
  constexpr int64_t kShort = 512;  // From here on the call is lost in the copy.
  if (bytes < kVectorBytes) return CopyFewBytes<kVectorBytes / 2, 1>(to, from, bytes);
  if (bytes > kShort) return void(__builtin_memcpy(to, from, bytes));
  const auto copy = [&](int64_t at) {
    StorePack(static_cast<char*>(to) + at,
              LoadPack<kVectorBytes>(static_cast<const char*>(from) + at));
  };
  for (int64_t at = 0; at < bytes - kVectorBytes; at += kVectorBytes) copy(at);
  copy(bytes - kVectorBytes);
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
