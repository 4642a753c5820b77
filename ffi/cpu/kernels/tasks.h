// Threads and scratch memory as kernels use them.
//
// Costs are rough times on one core. They decide only how work is shared out, so no result may
// depend on them.
#pragma once

#include "core/planner.h"
#include "cpu/kernels/simd/scalar.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

// Calls body(item) for each item in [0, count). For items of a few microseconds or more.
template <class Body>
void ParallelFor(const Pool& pool, int64_t count, double item_nanoseconds, const Body& body) {
  const auto call = [](const void* context, int64_t item) {
    (*static_cast<const Body*>(context))(item);
  };
  RunItems(pool, UsefulThreads(pool, count * item_nanoseconds), count, call, &body);
}

// Calls body(begin, end) on ranges that tile [0, count). For items of any size.
template <class Body>
void ParallelRanges(const Pool& pool, int64_t count, double item_nanoseconds, const Body& body) {
  // Enough that a thread which starts late, or is held up, leaves little for the others to wait on.
  constexpr int kRangesPerThread = 16;
  if (count == 0) return;
  const int threads = UsefulThreads(pool, count * item_nanoseconds);
  const int64_t size = threads == 1 ? count : CeilDiv(count, threads * kRangesPerThread);
  ParallelFor(pool, CeilDiv(count, size), size * item_nanoseconds,
              [&](int64_t range) { body(range * size, Min(count, (range + 1) * size)); });
}

// The time to read or write that many bytes of a cache-sized array.
constexpr double StreamNanoseconds(double bytes) { return bytes / 40; }

// `count` uninitialized elements; see ScratchBlock.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : block_(count, sizeof(T)) {}
  T* data() const { return static_cast<T*>(block_.data()); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  ScratchBlock block_;
};

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
