#include "ops/activate.h"
#include "cpu/kernels/simd/activation.h"
#include "cpu/kernels/walk.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace {

// The activation of x or, with dy, its gradient. A few vectors at a time pass through the functions
// that all dtypes share.
template <class T>
void Apply(const ops::Activate& op, const T* dy, const Pool& pool) {
  constexpr int64_t kVectors = 32;  // Short enough that the next ones arrive meanwhile.
  constexpr double kVectorNanoseconds = 4;
  const double cost = StreamNanoseconds((dy ? 3 : 2) * sizeof(T)) + kVectorNanoseconds / kLanes<T>;
  const T* x = static_cast<const T*>(op.x);
  T* y = static_cast<T*>(op.y);
  const bool selects = op.activation == ops::Activation::kRelu;
  ParallelElements(pool, op.count, cost, [&](int64_t begin, int64_t end) {
    Vec<T> values[kVectors];
    for (int64_t first = begin; first < end; first += kVectors * kLanes<T>) {
      const int64_t count = Min(end - first, kVectors * kLanes<T>);
      ForEachVector<T>(count, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
        values[i / kLanes<T>] =
            Max(Splat(Compute<T>(-ops::kFlatBeyond)), Load(x + first + i, lanes));
      });
      (dy ? SlopesInPlace<Vec<T>> : ActivateInPlace<Vec<T>>)(op.activation, values,
                                                             CeilDiv(count, kLanes<T>));
      ForEachVector<T>(count, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
        Vec<T> value = values[i / kLanes<T>];
        if (dy) {
          const Vec<T> given = Load(dy + first + i, lanes);
          value = selects ? (value > 0 ? given : value) : value * given;
        }
        Store(y + first + i, value, lanes);
      });
    }
  });
}

}  // namespace

void Run(const ops::Activate& op, const Pool& pool) {
  WithFloatType(op.dtype, [&]<class T>() { Apply<T>(op, nullptr, pool); });
}

void Run(const ops::ActivateGrad& op, const Pool& pool) {
  WithFloatType(op.dtype, [&]<class T>() { Apply(op, static_cast<const T*>(op.dy), pool); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
