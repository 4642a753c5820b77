// softmax's gradient, dx = y * (dy - sum(y * dy)), cut up like softmax itself.
#include "cpu/kernels/axis_tiles.h"
#include "ops/softmax.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace {

template <class T>
struct Arrays {
  const T* y;
  const T* dy;
  T* dx;

  JAX_DEVOPS_SIMD Vec<T> Product(int64_t at, int64_t lanes) const {
    return Load(y + at, lanes) * Load(dy + at, lanes);
  }
  JAX_DEVOPS_SIMD void Write(int64_t at, int64_t lanes, Vec<T> dot) const {
    Store(dx + at, Load(y + at, lanes) * (Load(dy + at, lanes) - dot), lanes);
  }
};

template <class T>
void ShortRowsGrad(Arrays<T> arrays, int64_t begin, int64_t end, int64_t length) {
  Vec<T> y[kShortRow], dy[kShortRow];
  for (int64_t row = begin; row < end; row += kLanes<T>) {
    const ShortRows<T> tile(length, end - row);
    tile.Read(y, arrays.y + row * length);
    tile.Read(dy, arrays.dy + row * length);
    Vec<T> dot{};
    for (int64_t j = 0; j < length; ++j) dot += y[j] * dy[j];
    for (int64_t j = 0; j < length; ++j) y[j] *= dy[j] - dot;
    tile.Write(arrays.dx + row * length, y);
  }
}

template <class T>
void StripGrad(Arrays<T> arrays, int64_t start, int64_t length, int64_t inner, int64_t width) {
  Vec<T> dots[kStripVectors];
  SumStrip<T>(dots, length, inner, width,
              [&](int64_t at, int64_t, int64_t lanes)
                  JAX_DEVOPS_INLINED { return arrays.Product(start + at, lanes); });
  for (int64_t row = length; row-- > 0;) {
    ForEachVector<T>(width, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
      arrays.Write(start + row * inner + i, lanes, dots[i / kLanes<T>]);
    });
  }
}

template <class T>
Compute<T> PieceDot(Arrays<T> arrays, int64_t start, int64_t count) {
  Vec<T> dot{};
  ForEachVector<T>(count, [&](int64_t i, int64_t lanes)
                              JAX_DEVOPS_INLINED { dot += arrays.Product(start + i, lanes); });
  return ReduceSum(dot);
}

template <class T>
void PieceGrad(Arrays<T> arrays, int64_t start, int64_t count, Compute<T> dot) {
  ForEachVector<T>(count, [&](int64_t i, int64_t lanes)
                              JAX_DEVOPS_INLINED { arrays.Write(start + i, lanes, Splat(dot)); });
}

template <class T>
void SoftmaxGrad(const ops::SoftmaxGrad& op, const Pool& pool, const Planner& planner) {
  using C = Compute<T>;
  constexpr double kCost = StreamNanoseconds(4 * sizeof(C));
  const Arrays<T> arrays{static_cast<const T*>(op.y), static_cast<const T*>(op.dy),
                         static_cast<T*>(op.dx)};
  enum { kStrips, kShortRows, kPieces };
  const bool dense = op.inner == 1, is_short = dense && op.length <= kShortRow;
  const Plan plan = planner.Choose({{"strips", true}, {"short_rows", is_short}, {"pieces", dense}},
                                   {!dense     ? kStrips
                                    : is_short ? kShortRows
                                               : kPieces});
  if (planner.dry_run) return;
  if (plan.path == kStrips) {
    ForEachStrip<T>(op, pool, kCost, [&](int64_t at, int64_t width) {
      StripGrad(arrays, at, op.length, op.inner, width);
    });
  } else if (plan.path == kShortRows) {
    ParallelElements(pool, op.outer, 2 * kCost * op.length, [&](int64_t begin, int64_t end) {
      ShortRowsGrad(arrays, begin, end, op.length);
    });
  } else {
    const auto merge = [](C* dots, int64_t count) {
      double total = 0;
      for (int64_t p = 0; p < count; ++p) total += dots[p];
      for (int64_t p = 0; p < count; ++p) dots[p] = static_cast<C>(total);
    };
    ForEachPiece<C>(
        op, pool, kCost, [&](int64_t at, int64_t n) { return PieceDot(arrays, at, n); }, merge,
        [&](int64_t at, int64_t n, C dot) { PieceGrad(arrays, at, n, dot); });
  }
}

}  // namespace

void Run(const ops::SoftmaxGrad& op, const Pool& pool, const Planner& planner) {
  WithFloatType(op.dtype, [&]<class T>() { SoftmaxGrad<T>(op, pool, planner); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
