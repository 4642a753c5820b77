// The arithmetic of softmax and of its gradient, behind one interface for the kernels that walk
// lines.
#pragma once

#include "gpu/device/math.h"
#include "gpu/device/pack.h"
#include "gpu/device/wave.h"

namespace jax_devops::gpu {

// The sum of exp(x - largest), which is rescaled whenever the largest element grows.
template <class C>
struct SoftmaxSum {
  static constexpr int kInputs = 1;
  static constexpr float kAbsent = -kInfinity;
  // Starting at a finite value keeps a share of only -inf from turning a whole line into NaN.
  C largest = sizeof(C) == 4 ? -__FLT_MAX__ : -__DBL_MAX__;
  C sum = 0;

  // element(input, i) gives one of N values.
  template <int N, class Element>
  JAX_DEVOPS_DEVICE void Add(Element element) {
    C top = largest;
#pragma unroll
    for (int i = 0; i < N; ++i) top = MaxNumber(top, element(0, i));
    Raise(top);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += FastExp(element(0, i) - largest);
  }

  JAX_DEVOPS_DEVICE void Merge(SoftmaxSum other) {
    Raise(MaxNumber(largest, other.largest));
    sum += other.sum * FastExp(other.largest - largest);
  }

  // reduce(value, combine, turn) combines a value over the threads of a line.
  template <class Reduce>
  JAX_DEVOPS_DEVICE void Share(Reduce reduce) {
    Raise(reduce(largest, [](C a, C b) { return MaxNumber(a, b); }, 0));
    sum = reduce(sum, [](C a, C b) { return a + b; }, 1);
  }

  // Returns the function that gives a result from the inputs at its place.
  JAX_DEVOPS_DEVICE auto Scaler() const {
    return [largest = largest, scale = FastReciprocal(sum)](C x, C) {
      return FastExp(x - largest) * scale;
    };
  }

  // The same for the elements last added to `own`, whose exponentials the compiler then reuses.
  JAX_DEVOPS_DEVICE auto Scaler(SoftmaxSum own) const {
    const C scale = FastExp(own.largest - largest) * FastReciprocal(sum);
    return [largest = own.largest, scale](C x, C) { return FastExp(x - largest) * scale; };
  }

  JAX_DEVOPS_DEVICE void Raise(C top) {
    sum *= FastExp(largest - top);
    largest = top;
  }
};

// The sum of y * dy.
template <class C>
struct SoftmaxGradSum {
  static constexpr int kInputs = 2;
  static constexpr float kAbsent = 0;
  C sum = 0;

  template <int N, class Element>
  JAX_DEVOPS_DEVICE void Add(Element element) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum = Fma(element(0, i), element(1, i), sum);
  }

  JAX_DEVOPS_DEVICE void Merge(SoftmaxGradSum other) { sum += other.sum; }

  template <class Reduce>
  JAX_DEVOPS_DEVICE void Share(Reduce reduce) {
    sum = reduce(sum, [](C a, C b) { return a + b; }, 0);
  }

  JAX_DEVOPS_DEVICE auto Scaler(SoftmaxGradSum = {}) const {
    return [sum = sum](C y, C dy) { return y * (dy - sum); };
  }
};

}  // namespace jax_devops::gpu
