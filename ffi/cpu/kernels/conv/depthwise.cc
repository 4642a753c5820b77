// Depthwise convolution with channels last. Memory bounds it, so it reads x and the weights where
// they lie, and writes y from registers. A tile is a few pixels of a row by one cache line of
// channels; the last tile along either axis steps back to overlap the one before it.
#include "cpu/kernels/conv/convolution.h"
#include "cpu/kernels/gemm/epilogue.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {
namespace {

constexpr int kVectors = kVectorBytes == kLineBytes ? 1 : 2;
// Eight or more sums hide the latency of an FMA. Seven divides the sizes of most networks.
constexpr int kPixels = kVectors == 1 ? 7 : 4;
// A smaller result is likely in cache, where prefetching only costs.
constexpr int64_t kCachedBytes = 2 << 20;

template <class T>
constexpr bool kUnzips = std::is_same_v<T, BF16> && kVectors == 2;

// Adds one row of the window. `pixels` are those that it reads, and c is the first channel.
//
// kTaps and kStride describe the window along a row if they are not 0. Each input is then listed
// and loaded once for all the outputs that use it; otherwise once for each tap and output.
template <int kTaps, int kStride, class T, int P>
JAX_DEVOPS_SIMD void AddTaps(Vec<T> (&tile)[P][kVectors], const T* const* pixels, int64_t c,
                             const T* weights, int64_t next_tap, int64_t taps) {
  const auto load = [](const T* from, int v)
                        JAX_DEVOPS_INLINED { return LoadVector<kUnzips<T>>(from, v); };
  if constexpr (kTaps > 0) {
    JAX_DEVOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
      // Loads again, where holding what the last vector loaded would spill the sums.
      if (kUnzips<T>) __atomic_signal_fence(__ATOMIC_SEQ_CST);
      Vec<T> factors[kTaps];
      JAX_DEVOPS_UNROLL for (int t = 0; t < kTaps; ++t) factors[t] =
          load(weights + t * next_tap, v);
      JAX_DEVOPS_UNROLL for (int e = 0; e < (P - 1) * kStride + kTaps; ++e) {
        const Vec<T> input = load(pixels[e] + c, v);
        JAX_DEVOPS_UNROLL for (int p = 0; p < P; ++p) {
          const int t = e - p * kStride;
          if (t >= 0 && t < kTaps) tile[p][v] = Fma(input, factors[t], tile[p][v]);
        }
      }
    }
  } else {
    for (int64_t t = 0; t < taps; ++t, pixels += P, weights += next_tap) {
      JAX_DEVOPS_UNROLL for (int p = 0; p < P; ++p) {
        JAX_DEVOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
          tile[p][v] = Fma(load(pixels[p] + c, v), load(weights, v), tile[p][v]);
        }
      }
    }
  }
}

// One row of the window, for a row of outputs.
template <class T>
struct WindowRow {
  const T* pixels;  // Null in the padding.
  const T* weights;
};

// What a thread keeps from one row of outputs to the next.
template <class T>
struct Tables {
  const T* padding;    // A pixel of zeros.
  WindowRow<T>* rows;  // Room for those of a window.
  const T** pixels;    // Room for those of a tile's windows.
};

// Lists the rows that the outputs in the row of `at` read. Returns the last that is not padding.
template <class T>
const T* ListRows(const Convolution& conv, Pixel at, WindowRow<T>* rows) {
  const ops::WindowAxis &d = conv.window.d, &h = conv.window.h;
  const T *image = conv.x.start.as<T>() + at.image * conv.x.image, *newest = nullptr;
  for (int64_t k = 0; k < d.kernel; ++k) {
    const int64_t frame = at.frame * d.stride + k * d.dilation - d.pad;
    for (int64_t i = 0; i < h.kernel; ++i) {
      const int64_t row = at.row * h.stride + i * h.dilation - h.pad;
      const bool inside = frame >= 0 && frame < d.input && row >= 0 && row < h.input;
      if (inside) newest = image + frame * conv.x.frame + row * conv.x.row;
      *rows++ = {inside ? newest : nullptr, conv.w.start.as<T>() + conv.w.Offset({k, i, 0})};
    }
  }
  return newest;
}

template <class T, int P, int kTaps, int kStride>
void ConvolveRow(const Convolution& conv, Pixel first, int64_t columns, const Tables<T>& tables) {
  constexpr int kWidth = kVectors * kLanes<T>;
  const auto [padding, rows, table] = tables;
  const ops::WindowAxis w = conv.window.w;
  const int64_t channels = conv.groups, next_pixel = conv.x.column, next_tap = conv.w.column;
  const int64_t height = conv.window.d.kernel * conv.window.h.kernel;
  const int64_t listed = kTaps > 0 ? (P - 1) * kStride + kTaps : P * w.kernel;
  const Output output = conv.OutputAt(first);
  const T* newest = ListRows(conv, first, rows);
  // A tile's jumps from pixel to pixel hide from the hardware that x and y are streams.
  const bool prefetches = newest && conv.pixels() * channels * int64_t{sizeof(T)} > kCachedBytes;
  if (!prefetches) newest = conv.x.start.as<T>();

  for (int64_t next_j = 0; next_j < columns; next_j += P) {
    const int64_t j = Min(next_j, columns - P), left = (first.column + j) * w.stride - w.pad;
    const bool is_inner = kTaps > 0 && left >= 0 && left + listed <= w.input;
    for (int64_t u = 0; u < height; ++u) {
      const T* row = rows[u].pixels;
      if (is_inner && row) {
        const T* pixel = row + left * next_pixel;
        for (int64_t e = 0; e < listed; ++e, pixel += next_pixel) table[u * listed + e] = pixel;
        continue;
      }
      const uint64_t limit = row ? w.input : 0;
      for (int64_t e = 0; e < listed; ++e) {
        const int64_t column = left + (kTaps > 0 ? e : e % P * w.stride + e / P * w.dilation);
        table[u * listed + e] = uint64_t(column) < limit ? row + column * next_pixel : padding;
      }
    }
    constexpr int kInputs = P * Max(kStride, 1);
    const T *ahead = newest + Clamp(left + 2 * kInputs, 0, 2 * w.input) * next_pixel,
            *results = output.out.At<T>(j + 2 * P, 0);
    for (int64_t next_c = 0; next_c < channels; next_c += kWidth) {
      const int64_t c = Min(next_c, channels - kWidth);
      Vec<T> tile[P][kVectors] = {};
      for (int64_t u = 0; u < height; ++u) {
        AddTaps<kTaps, kStride>(tile, table + u * listed, c, rows[u].weights + c, next_tap,
                                w.kernel);
      }
      if (prefetches) {
        constexpr int kLine = kLineBytes / sizeof(T);
        JAX_DEVOPS_UNROLL for (int e = 0; e < kInputs * kWidth; e += kLine) {
          __builtin_prefetch(ahead + e);
        }
        JAX_DEVOPS_UNROLL for (int e = 0; e < P * kWidth; e += kLine) {
          __builtin_prefetch(results + e, 1);
        }
        ahead += kInputs * kWidth, results += P * kWidth;
      }
      Emit<T, kUnzips<T>>(tile, output, j, c);
    }
  }
}

template <class T>
auto ChooseKernel(const ops::WindowAxis& w) {
  if (w.output < kPixels) return ConvolveRow<T, 1, 0, 0>;
  if (w.kernel == 3 && w.dilation == 1 && w.stride == 1) return ConvolveRow<T, kPixels, 3, 1>;
  if (w.kernel == 3 && w.dilation == 1 && w.stride == 2) return ConvolveRow<T, kPixels, 3, 2>;
  if (w.kernel == 5 && w.dilation == 1 && w.stride == 1) return ConvolveRow<T, kPixels, 5, 1>;
  if (w.kernel == 5 && w.dilation == 1 && w.stride == 2) return ConvolveRow<T, kPixels, 5, 2>;
  if (w.kernel == 7 && w.dilation == 1 && w.stride == 1) return ConvolveRow<T, kPixels, 7, 1>;
  return ConvolveRow<T, kPixels, 0, 0>;
}

}  // namespace

bool SuitsDepthwise(const Convolution& conv) {
  return conv.channels == 1 && conv.filters == 1 && conv.groups >= kVectors * conv.lanes() &&
         conv.x.channel == 1 && conv.y.channel == 1 && conv.w.group == 1;
}

void ConvolveDepthwise(const Convolution& conv, const Pool& pool) {
  // Long rows, as of audio, are cut into pieces. The last takes the remainder, so holds a tile.
  constexpr int64_t kPiece = 16 * kPixels;
  const int64_t height = conv.window.h.output, width = conv.window.w.output;
  const int64_t depth = conv.window.d.output, pieces = Max(width / kPiece, 1);
  const int64_t tasks = conv.images * depth * height * pieces;
  WithFloatType(conv.x.start.dtype, [&]<class T>() {
    const auto kernel = ChooseKernel<T>(conv.window.w);
    const double nanoseconds = 2 * FmaNanoseconds<T>(conv.multiply_adds()) +
                               StreamNanoseconds(2.0 * conv.pixels() * conv.groups * sizeof(T));
    ParallelRanges(pool, tasks, nanoseconds / tasks, [&](int64_t begin, int64_t end) {
      const Scratch<T> padding(conv.groups);
      const Scratch<const T*> table(kPixels * conv.taps());
      const Scratch<WindowRow<T>> rows(conv.taps() / conv.window.w.kernel);
      const Tables<T> tables{padding.data(), rows.data(), table.data()};
      Fill(padding.data(), 0, conv.groups);
      for (int64_t task = begin; task < end; ++task) {
        const int64_t row = task / pieces, piece = task % pieces, first = piece * kPiece;
        const int64_t frame = row / height;
        kernel(conv, {frame / depth, frame % depth, row % height, first},
               piece + 1 < pieces ? kPiece : width - first, tables);
      }
    });
  });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
