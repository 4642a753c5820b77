// rms_norm: one pass sums a row's squares, and a second scales it while it is still in cache.
#include "ops/rms_norm.h"
#include "cpu/kernels/axis_tiles.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace {

// The arrays from one place in y on.
template <class T>
struct Cursor {
  using C = Compute<T>;
  const T* x;
  const C* scale;  // The example's, or null.
  T* y;

  Cursor(const ops::RmsNorm& op, int64_t offset)
      : x(static_cast<const T*>(op.x) + offset),
        scale(static_cast<const C*>(op.scale)),
        y(static_cast<T*>(op.y) + offset) {
    if (op.batch.rank == 0) return;
    const auto at = op.batch.At(offset / (op.outer * op.length * op.inner));
    x += at[op.kX] - at[op.kY];
    scale += at[op.kScale];
  }

  JAX_DEVOPS_SIMD Vec<T> Square(int64_t at, int64_t lanes) const {
    const Vec<T> value = Load(x + at, lanes);
    return value * value;
  }
  JAX_DEVOPS_SIMD C ScaleAt(int64_t index) const { return scale ? scale[index] : 1; }
};

template <class C>
JAX_DEVOPS_SIMD C Factor(const ops::RmsNorm& op, C squares) {
  const C mean = squares / static_cast<C>(op.length) + static_cast<C>(op.epsilon);
  if constexpr (sizeof(C) == 4) return 1 / __builtin_sqrtf(mean);
  return 1 / __builtin_sqrt(mean);
}

template <class V>
JAX_DEVOPS_SIMD V Factors(const ops::RmsNorm& op, V squares) {
  for (int i = 0; i < kLanesOf<V>; ++i) squares[i] = Factor(op, squares[i]);
  return squares;
}

template <class T>
void NormalizeStrip(const ops::RmsNorm& op, Cursor<T> c, int64_t width) {
  Vec<T> factors[kStripVectors];
  SumStrip<T>(factors, op.length, op.inner, width,
              [&](int64_t at, int64_t, int64_t lanes)
                  JAX_DEVOPS_INLINED { return c.Square(at, lanes); });
  for (int64_t v = 0; v < CeilDiv(width, kLanes<T>); ++v) factors[v] = Factors(op, factors[v]);
  for (int64_t row = op.length; row-- > 0;) {
    const Compute<T> scale = c.ScaleAt(row);
    ForEachVector<T>(width, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
      const int64_t at = row * op.inner + i;
      Store(c.y + at, Load(c.x + at, lanes) * factors[i / kLanes<T>] * scale, lanes);
    });
  }
}

template <class T>
void NormalizeShortRows(const ops::RmsNorm& op, Cursor<T> c, int64_t rows) {
  Vec<T> columns[kShortRow];
  for (int64_t row = 0; row < rows; row += kLanes<T>) {
    const ShortRows<T> tile(op.length, rows - row);
    tile.Read(columns, c.x + row * op.length);
    Vec<T> squares{};
    for (int64_t j = 0; j < op.length; ++j) squares = Fma(columns[j], columns[j], squares);
    const Vec<T> factors = Factors(op, squares);
    for (int64_t j = 0; j < op.length; ++j) columns[j] = columns[j] * factors * c.ScaleAt(j);
    tile.Write(c.y + row * op.length, columns);
  }
}

template <class T>
Compute<T> SumSquares(Cursor<T> c, int64_t count) {
  constexpr int kChains = 4;  // Enough to hide an addition's latency.
  Vec<T> sums[kChains] = {};
  int64_t i = 0;
  for (; i + kChains * kLanes<T> <= count; i += kChains * kLanes<T>) {
    for (int k = 0; k < kChains; ++k) sums[k] += c.Square(i + k * kLanes<T>, kLanes<T>);
  }
  for (; i < count; i += kLanes<T>) sums[0] += c.Square(i, count - i);
  return ReduceSum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class T>
void ScalePiece(Cursor<T> c, int64_t column, int64_t count, Compute<T> factor) {
  ForEachVector<T>(count, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
    const Vec<T> y = Load(c.x + i, lanes) * factor;
    Store(c.y + i, c.scale ? y * Load(c.scale + column + i, lanes) : y, lanes);
  });
}

template <class T>
void RmsNorm(const ops::RmsNorm& op, const Pool& pool, const Planner& planner) {
  using C = Compute<T>;
  constexpr double kCost = StreamNanoseconds(3 * sizeof(C));
  enum { kStrips, kShortRows, kPieces };
  const bool dense = op.inner == 1;
  const bool is_short = dense && op.length <= kShortRow && op.batch.rank == 0;
  const Plan plan = planner.Choose({{"strips", true}, {"short_rows", is_short}, {"pieces", dense}},
                                   {is_short ? kShortRows
                                    : dense  ? kPieces
                                             : kStrips});
  if (planner.dry_run) return;
  const ops::AxisShape all{op.dtype, op.batch.count * op.outer, op.length, op.inner};
  if (plan.path == kStrips) {
    ForEachStrip<T>(all, pool, kCost, [&](int64_t at, int64_t width) {
      NormalizeStrip(op, Cursor<T>(op, at), width);
    });
  } else if (plan.path == kShortRows) {
    ParallelElements(pool, op.outer, 2 * kCost * op.length, [&](int64_t begin, int64_t end) {
      NormalizeShortRows(op, Cursor<T>(op, begin * op.length), end - begin);
    });
  } else {
    const auto merge = [&](C* pieces, int64_t count) {
      double total = 0;
      for (int64_t p = 0; p < count; ++p) total += pieces[p];
      Fill(pieces, Factor(op, static_cast<C>(total)), count);
    };
    ForEachPiece<C>(
        all, pool, kCost, [&](int64_t at, int64_t n) { return SumSquares(Cursor<T>(op, at), n); },
        merge,
        [&](int64_t at, int64_t n, C factor) {
          ScalePiece(Cursor<T>(op, at), at % op.length, n, factor);
        });
  }
}

}  // namespace

void Run(const ops::RmsNorm& op, const Pool& pool, const Planner& planner) {
  WithFloatType(op.dtype, [&]<class T>() { RmsNorm<T>(op, pool, planner); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
