// Finds the tiles that Winograd's rounding has spoiled, and computes them again.
#include "cpu/kernels/conv/phases.h"
#include "cpu/kernels/conv/winograd.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products::winograd {
namespace {

// An ordinary window's terms add up, in absolute value, to about the scale.
constexpr double kSmallWindow = 0x1p-5;

struct WindowSum {
  double value = 0, magnitude = 0;  // Of the terms, and of their absolute values.
};

template <class T>
WindowSum SumWindowOf(const Convolution& conv, Pixel at, int64_t filter) {
  const ops::WindowAxis &d = conv.window.d, &h = conv.window.h, &w = conv.window.w;
  WindowSum sum;
  ForEachTap(conv.window, [&](int64_t, Tap tap) {
    const int64_t k = at.frame * d.stride + tap.frame * d.dilation - d.pad;
    const int64_t i = at.row + tap.row - h.pad, j = at.column + tap.column - w.pad;
    if (k < 0 || k >= d.input || i < 0 || i >= h.input || j < 0 || j >= w.input) return;
    const T* x = conv.x.At({at.image, k, i, j}).as<T>();
    const T* weights = conv.w.At(0, filter, 0, tap).start.as<T>();
    for (int64_t c = 0; c < conv.channels; ++c) {
      const double term = double{Widen(x[c * conv.x.channel])} * Widen(weights[c * conv.w.channel]);
      sum.value += term;
      sum.magnitude += __builtin_fabs(term);
    }
  });
  return sum;
}

WindowSum SumWindow(const Convolution& conv, Pixel at, int64_t filter) {
  WindowSum sum;
  WithFloatType(conv.x.start.dtype, [&]<class T>() { sum = SumWindowOf<T>(conv, at, filter); });
  return sum;
}

// The outputs of neighbouring tiles in a row, as a convolution of their own.
Convolution Restricted(const Convolution& conv, Pixel corner, int64_t tiles) {
  const auto restrict = [](ops::WindowAxis& axis, int64_t first, int64_t most) {
    axis.output = Min(axis.output - first, most);
    axis.pad -= first * axis.stride;
  };
  Convolution part = conv;
  part.images = 1;
  restrict(part.window.d, corner.frame, 1);
  restrict(part.window.h, corner.row, OutputsOf(conv.window.h.kernel));
  restrict(part.window.w, corner.column, tiles * kOutputs);
  part.x.start = conv.x.start + corner.image * conv.x.image;
  part.y.start = conv.y.At(corner);
  part.residual.start = conv.residual.At(corner);
  return part;
}

}  // namespace

// Chance alone makes one output in some tens of thousands faint, and a spoiled tile has many more.
// So the faint ones are also a sample, and one with a small window speaks for its whole tile.
bool SettleFaintOutputs(const Convolution& conv, Pixel corner, Span filters, const float* scales,
                        const TileSums& sums) {
  // More than these in one tile are not chance, and would be slow to sum one by one.
  constexpr int kMostFaint = 3;
  int faint = 0;
  for (int64_t r = 0; r < sums.rows; ++r) {
    for (int64_t c = 0; c < sums.columns; ++c) {
      float* y = sums.data + r * sums.row + c * sums.column;
      for (int64_t first = 0; first < filters.count; first += kLanes<float>) {
        const Floats shortfall = kFaint * Load(scales + first) - Abs(Load(y + first));
        if (!(ReduceMax(shortfall) > 0)) continue;
        for (int64_t f = first; f < Min(first + kLanes<float>, filters.count); ++f) {
          if (!(shortfall[f - first] > 0)) continue;
          if (++faint > kMostFaint) return false;
          const Pixel at{corner.image, corner.frame, corner.row + r, corner.column + c};
          const WindowSum sum = SumWindow(conv, at, filters.first + f);
          if (sum.magnitude < kSmallWindow * scales[f]) return false;
          y[f] = static_cast<float>(sum.value);
        }
      }
    }
  }
  return true;
}

bool HasSmallWindow(const Convolution& conv, Pixel corner, Span filters, const float* scales,
                    const TileSums& sums) {
  Pixel dimmest = corner;
  float least = kInfinity<float>;
  for (int64_t r = 0; r < sums.rows; ++r) {
    for (int64_t c = 0; c < sums.columns; ++c) {
      const float* y = sums.data + r * sums.row + c * sums.column;
      Floats sizes{};
      for (int64_t f = 0; f < filters.count; f += kLanes<float>) sizes += Abs(Load(y + f));
      if (const float size = ReduceSum(sizes); size < least) {
        least = size;
        dimmest = {corner.image, corner.frame, corner.row + r, corner.column + c};
      }
    }
  }
  int64_t largest = 0;
  for (int64_t f = 1; f < filters.count; ++f) largest = scales[f] > scales[largest] ? f : largest;
  return SumWindow(conv, dimmest, filters.first + largest).magnitude <
         kSmallWindow * scales[largest];
}

SpoiledTiles::SpoiledTiles(const Convolution& conv) : tiling_(conv), marks_(tiling_.count) {
  __builtin_memset(marks_.data(), 0, tiling_.count);
}

void SpoiledTiles::Mark(int64_t tile) {
  if (!__atomic_exchange_n(&marks_[tile], true, __ATOMIC_RELAXED)) {
    __atomic_fetch_add(&count_, 1, __ATOMIC_RELAXED);
  }
}

// A lone tile costs the direct path about twice its share, since it packs all of the weights.
bool SpoiledTiles::TooMany() const {
  return 4 * __atomic_load_n(&count_, __ATOMIC_RELAXED) > tiling_.count;
}

void SpoiledTiles::Recompute(const Convolution& conv, const Pool& pool) const {
  if (count_ == 0) return;
  const Scratch<Span> runs(count_);
  int64_t count = 0;
  for (int64_t tile = 0; tile < tiling_.count; ++tile) {
    if (!marks_[tile]) continue;
    if (tile % tiling_.columns == 0 || !marks_[tile - 1]) runs[count++] = {tile, 0};
    ++runs[count - 1].count;
  }
  const auto recompute = [&](int64_t run, const Pool& threads) {
    const Convolution part = Restricted(conv, tiling_.Corner(runs[run].first), runs[run].count);
    ConvolveDirect({&part}, threads);
  };
  if (count == 1) return recompute(0, pool);
  const double share = double(count_) / tiling_.count / count;
  ParallelFor(pool, count, FmaNanoseconds<float>(2 * share * conv.multiply_adds()),
              [&](int64_t run) { recompute(run, Pool{}); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products::winograd
