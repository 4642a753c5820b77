#include "cpu/kernels/gemm/block.h"

#include "cpu/kernels/gemm/epilogue.h"

#include "cpu/kernels/gemm/pairs.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {
namespace {

constexpr int kUnroll = 4;

constexpr struct UnitStepTable {
  int64_t steps[kBlockDepth<float>];
  constexpr UnitStepTable() : steps() {
    for (int64_t k = 0; k < kBlockDepth<float>; ++k) steps[k] = k;
  }
} kUnitSteps;

// sum += a * b. In assembly where there is an FMA on x86, since in an unrolled loop GCC moves the
// sums from register to register and ends up spilling them.
template <class V>
JAX_DEVOPS_SIMD void AddProduct(V a, V b, V& sum) {
#if defined(__FMA__) && !defined(JAX_DEVOPS_WIDE_VECTORS)
  if constexpr (sizeof(LaneOf<V>) == 4) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    asm volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
#else
  sum = Fma(a, b, sum);
#endif
}

// What the tiles of one strip of rows share.
template <class F>
struct Strip {
  const F* rows[kTileRows];
  const int64_t* steps;
  int64_t depth;
  const F* partial;  // Sums to add, or null.
  int64_t partial_stride;
};

// The micro-kernel. It starts from 0 and adds the partial sums last, which keeps the rounding error
// of a long sum small.
template <class F, bool kPaired, int R, int V>
void MultiplyTile(const Strip<F>& strip, const F* panel, const Output& output, int64_t i,
                  int64_t j) {
  const F* rows[R];
  Vec<F> tile[R][V];
  JAX_DEVOPS_UNROLL for (int r = 0; r < R; ++r) {
    rows[r] = strip.rows[r];
    JAX_DEVOPS_UNROLL for (int v = 0; v < V; ++v) tile[r][v] = Vec<F>{};
  }
  const auto add = [&](int64_t step) __attribute__((always_inline)) {
    Vec<F> right[V];
    JAX_DEVOPS_UNROLL for (int v = 0; v < V; ++v) right[v] = Load(panel + v * kLanes<F>);
    JAX_DEVOPS_UNROLL for (int r = 0; r < R; ++r) {
      const Vec<F> left = Splat(rows[r][step]);
      JAX_DEVOPS_UNROLL for (int v = 0; v < V; ++v) {
        if constexpr (kPaired) {
          tile[r][v] = DotPairs(left, right[v], tile[r][v]);
        } else {
          AddProduct(left, right[v], tile[r][v]);
        }
      }
    }
    panel += V * kLanes<F>;
  };
  int64_t k = 0;
  if constexpr (R == kTileRows && V == kTileVectors) {
    // Nearly all work is in whole tiles. Each instruction saved counts when two threads share a
    // core.
    const int64_t whole = strip.depth / kUnroll * kUnroll;
    if (strip.steps == kUnitSteps.steps) {
      for (; k < whole; k += kUnroll) {
        JAX_DEVOPS_UNROLL for (int u = 0; u < kUnroll; ++u) add(k + u);
      }
    } else {
      for (; k < whole; k += kUnroll) {
        JAX_DEVOPS_UNROLL for (int u = 0; u < kUnroll; ++u) add(strip.steps[k + u]);
      }
    }
  }
  for (; k < strip.depth; ++k) add(strip.steps[k]);
  if (strip.partial) {
    JAX_DEVOPS_UNROLL for (int r = 0; r < R; ++r) {
      const F* partial = strip.partial + r * strip.partial_stride + j;
      JAX_DEVOPS_UNROLL for (int v = 0; v < V; ++v) tile[r][v] += Load(partial + v * kLanes<F>);
    }
  }
  Emit<F>(tile, output, i, j);
}

template <class F>
using TileKernel = void (*)(const Strip<F>&, const F*, const Output&, int64_t, int64_t);

// By (rows - 1) * kTileVectors + vectors - 1.
template <class F, bool kPaired, int... n>
const TileKernel<F>* TileKernels(std::integer_sequence<int, n...>) {
  static constexpr TileKernel<F> kKernels[] = {
      MultiplyTile<F, kPaired, n / kTileVectors + 1, n % kTileVectors + 1>...};
  return kKernels;
}

template <class F>
const TileKernel<F>* TileKernels(bool paired) {
  constexpr std::make_integer_sequence<int, kTileRows * kTileVectors> kShapes;
  if constexpr (kMayPair && std::is_same_v<F, float>) {
    if (paired) return TileKernels<F, true>(kShapes);
  }
  return TileKernels<F, false>(kShapes);
}

// Two strips share what would leave a last one too low to hide the latency of an FMA.
int64_t StripHeight(int64_t rows_left) {
  return rows_left <= kTileRows ? rows_left : rows_left < 2 * kTileRows - 2 ? 4 : kTileRows;
}

// The lines that a tile will write arrive while it is being summed.
template <class F>
JAX_DEVOPS_SIMD void PrefetchTile(const F* tile, int64_t stride, int64_t rows) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int c = 0; c < kPanel<F>; c += kLineBytes / sizeof(F)) {
      __builtin_prefetch(tile + r * stride + c, 1);
    }
  }
}

}  // namespace

const int64_t* UnitSteps() { return kUnitSteps.steps; }

template <class F>
void Multiply(const Left<F>& left, int64_t rows, const Panels<F>& right, const Sums<F>& sums,
              const Output* output, Lookahead next) {
  // Whole strips and whole vectors, which a transposed result is written in.
  constexpr int64_t kFinishRows = 48;
  const TileKernel<F>* kernels = TileKernels<F>(right.paired);
  const int64_t columns = right.columns;
  // Tiles left of this column write the output themselves. The others go through the sums.
  int64_t direct = 0;
  if (output && output->out.start.dtype == kDtypeOf<F> && output->out.column == 1) {
    direct = columns % kLanes<F> == 0 ? columns : columns / kPanel<F> * kPanel<F>;
  }
  const Output to_sums = PlainOutput(sums.data, sums.stride);
  const bool reuses_rows = output && !sums.started;
  Strip<F> strip{{}, left.steps, right.depth, nullptr, sums.stride};
  const int64_t panels = CeilDiv(columns, kPanel<F>);

  const bool copied = next.pending();
  next.Spread(CeilDiv(rows, kTileRows) * panels);
  Lookahead results;
  for (int64_t i = 0, finished = 0; i < rows;) {
    const int64_t height = StripHeight(rows - i), origin = reuses_rows ? finished : 0;
    for (int64_t r = 0; r < height; ++r) {
      strip.rows[r] = left.data + (left.rows ? left.rows[i + r] : (i + r) * left.stride);
    }
    if (sums.started) strip.partial = sums.data + i * sums.stride;
    if (!left.rows && !copied) {
      next = {{AddressOf(left.data + (i + height) * left.stride), left.stride, 1},
              Min(rows - i - height, kTileRows),
              right.depth};
      next.Spread(panels);
    }
    if (output && direct == 0 && i == finished) {
      results = {output->out.From(i, 0), Min(rows - i, kFinishRows), columns};
      results.Spread(CeilDiv(Min(rows - i, kFinishRows), kTileRows) * panels);
    }
    for (int64_t j = 0; j < columns; j += kPanel<F>) {
      next.Step();
      results.Step();
      const auto kernel = kernels[(height - 1) * kTileVectors + right.Width(j) / kLanes<F> - 1];
      if (j < direct) {
        PrefetchTile(output->out.At<F>(i, j), output->out.row, height);
        kernel(strip, right.Panel(j), *output, i, j);
      } else {
        kernel(strip, right.Panel(j), to_sums, i - origin, j);
      }
    }
    i += height;
    if (output && direct < columns && (i == rows || i - finished >= kFinishRows)) {
      Finish(sums.data + (finished - origin) * sums.stride + direct, sums.stride, i - finished,
             columns - direct, output->From(finished, direct));
      finished = i;
    }
  }
}

template void Multiply(const Left<float>&, int64_t, const Panels<float>&, const Sums<float>&,
                       const Output*, Lookahead);
template void Multiply(const Left<double>&, int64_t, const Panels<double>&, const Sums<double>&,
                       const Output*, Lookahead);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
