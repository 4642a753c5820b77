// The arithmetic that the norms' kernels share. With dz = dy * the activation's slope, and
// g = dz * scale, the gradient is
//
//   dx = (g - mean(g) - normal * mean(g * normal)) * factor
//   dscale = sum(dz * normal), dbias = sum(dz)
#pragma once

#include "gpu/device/block.h"
#include "gpu/device/math.h"
#include "gpu/device/pack.h"
#include "gpu/kernels/norm/params.h"
#include "ops/norm.h"

namespace jax_devops::gpu {

template <class C>
struct Two {
  C first, second;

  JAX_DEVOPS_DEVICE Two operator+(Two other) const {
    return {first + other.first, second + other.second};
  }
  // Adds a value and its product with `weight`.
  JAX_DEVOPS_DEVICE void Add(C value, C weight) {
    first += value, second = Fma(value, weight, second);
  }
};

// A kernel's parameters. After Forget the compiler must read them again, and work out again what
// follows from them. It would otherwise hold that for all passes at once, in more scalar registers
// than AMD has.
template <class Params>
class Forgetful {
 public:
  JAX_DEVOPS_DEVICE explicit Forgetful(const Params& params) : params_(params) {}
  JAX_DEVOPS_DEVICE const Params* operator->() const { return &params_ + zero_; }
  JAX_DEVOPS_DEVICE void Forget() {
#if defined(__AMDGCN__)
    zero_ = 0;
    asm volatile("" : "+s"(zero_));
#endif
  }

 private:
  const Params& params_;
  u32 zero_ = 0;
};

// Moves a value that all lanes share to AMD's vector registers, with all that follows from it.
JAX_DEVOPS_DEVICE int64_t PerLane(int64_t value) {
#if defined(__AMDGCN__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

JAX_DEVOPS_DEVICE int PlaceOn(ThreadAxis axis) {
  return (ThreadIndex() >> axis.shift) & ((1 << axis.bits) - 1);
}

// Sums over the threads along `axis` of a block of at most kThreads.
template <int kThreads, class V, int N>
JAX_DEVOPS_DEVICE Pack<V, N> SumOver(ThreadAxis axis, Pack<V, N> values) {
  __shared__ Pack<V, N> scratch[kThreads];
  const auto add = [](Pack<V, N> a, Pack<V, N> b) {
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] = a[i] + b[i];
    return a;
  };
  const int step = 1 << axis.shift, span = step << axis.bits;
  values = BlockReduce(values, add, step, span, scratch);
  if (span > Max(step, kWaveSize)) Barrier();
  return values;
}

// The mean is the pivot and an offset, since one float may miss it by much of the spread.
template <class C>
struct Normalizer {
  C pivot, factor, shift;

  JAX_DEVOPS_DEVICE C operator()(C x) const { return Fma(x - pivot, factor, shift); }
  JAX_DEVOPS_DEVICE C Gradient(C g, C normal, Two<C> means) const {
    return Fma(normal, -means.second, g - means.first) * factor;
  }
};

// The sums of d = x - pivot and of its square. The pivot follows the mean, so that little cancels.
template <class C>
struct Moments {
  C count = 0, pivot = 0;
  Two<C> sums = {};

  JAX_DEVOPS_DEVICE void MoveTo(C to) {
    const C step = pivot - to, first = Fma(count, step, sums.first);
    sums = {first, Fma(step, sums.first + first, sums.second)};
    pivot = to;
  }

  // Adds the first `taken` of the values element(0) to element(N - 1), of which the rest are 0.
  template <int N, class Element>
  JAX_DEVOPS_DEVICE void Add(int taken, bool centered, Element element) {
    if (centered && taken > 0) {
      C total = count * pivot;
#pragma unroll
      for (int i = 0; i < N; ++i) total += element(i);
      MoveTo(total * FastReciprocal(count + taken));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const C d = i < taken ? element(i) - pivot : 0;
      sums.Add(d, d);
    }
    count += taken;
  }

  JAX_DEVOPS_DEVICE void Merge(Moments other) {
    const Two<C> both = Weight() + other.Weight();
    MoveNear(both), other.MoveNear(both);
    count += other.count, sums = sums + other.sums;
  }

  // Threads that share a set add up their weights, move near the result, and add up their sums.
  JAX_DEVOPS_DEVICE Two<C> Weight() const { return {count, Fma(count, pivot, sums.first)}; }
  JAX_DEVOPS_DEVICE void MoveNear(Two<C> weight) { MoveTo(weight.second / weight.first); }

  JAX_DEVOPS_DEVICE Normalizer<C> Finish(bool centered, C epsilon) const {
    const C offset = centered ? sums.first / count : 0;
    const C variance = Fma(-offset, offset, sums.second / count);
    const C factor = 1 / Sqrt((variance < 0 ? 0 : variance) + epsilon);
    return {pivot, factor, -offset * factor};
  }
};

// The arrays of one example.
template <class T>
struct NormExample {
  using C = Compute<T>;
  const T* x;
  const T* dy;
  T* out;
  const C* scale;
  const C* bias;

  JAX_DEVOPS_DEVICE NormExample(const NormArrays& arrays, Nest<5>::Offsets at) {
    // An absent array has the offset 0, and so stays null.
    x = static_cast<const T*>(arrays.x) + at[ops::Norm::kX];
    dy = static_cast<const T*>(arrays.dy) + at[ops::Norm::kDy];
    out = static_cast<T*>(arrays.out) + at[ops::Norm::kOut];
    scale = static_cast<const C*>(arrays.scale) + at[ops::Norm::kScale];
    bias = static_cast<const C*>(arrays.bias) + at[ops::Norm::kBias];
  }
};

// Writes to N channels of a block's share of dbias and dscale, or adds to what it wrote before.
template <class C, int N>
JAX_DEVOPS_DEVICE void AddShare(const NormArrays& arrays, int64_t at, Pack<Two<C>, N> sums,
                                bool is_first) {
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    if (!arrays.sums[which]) continue;
    C* to = static_cast<C*>(arrays.sums[which]) + at;
    Pack<C, N> total = {};
    if (!is_first) total = LoadPack<N>(to);
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] += which ? sums[i].second : sums[i].first;
    StorePack(to, total);
  }
}

}  // namespace jax_devops::gpu
