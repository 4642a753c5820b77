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

// Two vectors of bfloat16 widen in one instruction each if they take the even and the odd channels.
template <class T>
constexpr bool kUnzips = std::is_same_v<T, BF16> && kVectors == 2;

template <class T>
JAX_DEVOPS_SIMD Vec<T> LoadChannels(const T* from, int v) {
  if constexpr (kUnzips<T>) {
    const auto both =
        BitCast<FloatBits>(LoadPack<2 * kLanes<T>>(reinterpret_cast<const uint16_t*>(from)));
    return BitCast<Floats>(v == 0 ? both << 16 : both & 0xffff0000);
  } else {
    return Load(from + v * kLanes<T>);
  }
}

template <int kHalf>
constexpr int Zip(int i, int lanes) {
  return (kHalf * lanes + i) / 2 + i % 2 * lanes;
}

// kTaps and kStride describe the window along a row if they are not 0. Each input is then loaded
// once for all the outputs that use it.
template <class T, int P, int kTaps, int kStride>
void ConvolveRow(const Convolution& conv, int64_t n, int64_t i, Span columns) {
  constexpr int kWidth = kVectors * kLanes<T>;
  static constexpr T kPadding[kWidth] = {};
  const ops::WindowAxis h = conv.window.h, w = conv.window.w;
  const int64_t channels = conv.groups, next_pixel = conv.x.column, next_tap = conv.w.column;
  const Output output = conv.OutputAt(n, 0, i, columns.first);
  const T* image = conv.x.start.as<T>() + n * conv.x.image;
  // A tile's jumps from pixel to pixel hide from the hardware that x and y are streams.
  const bool prefetches = conv.pixels() * channels * int64_t{sizeof(T)} > kCachedBytes;
  const T* newest_row =
      image + Clamp(i * h.stride + (h.kernel - 1) * h.dilation - h.pad, 0, h.input) * conv.x.row;

  for (int64_t next_j = 0; next_j < columns.count; next_j += P) {
    const int64_t j = Min(next_j, columns.count - P), left = (columns.first + j) * w.stride - w.pad;
    for (int64_t next_c = 0; next_c < channels; next_c += kWidth) {
      const int64_t c = Min(next_c, channels - kWidth);
      Vec<T> tile[P][kVectors] = {};
      for (int64_t u = 0; u < h.kernel; ++u) {
        const int64_t row = i * h.stride + u * h.dilation - h.pad;
        const bool inside = row >= 0 && row < h.input;
        const uint64_t limit = inside ? w.input : 0;
        const T* x = image + (inside ? row * conv.x.row + c : 0);
        const T* weights = conv.w.start.as<T>() + u * conv.w.row + c;
        const auto pixel = [&](int64_t column) __attribute__((always_inline)) {
          return uint64_t(column) < limit ? x + column * next_pixel : kPadding;
        };
        if constexpr (kTaps > 0) {
          JAX_DEVOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
            Vec<T> taps[kTaps];
            JAX_DEVOPS_UNROLL for (int t = 0; t < kTaps; ++t) {
              taps[t] = LoadChannels(weights + t * next_tap, v);
            }
            JAX_DEVOPS_UNROLL for (int e = 0; e < (P - 1) * kStride + kTaps; ++e) {
              const Vec<T> input = LoadChannels(pixel(left + e), v);
              JAX_DEVOPS_UNROLL for (int p = 0; p < P; ++p) {
                const int t = e - p * kStride;
                if (t >= 0 && t < kTaps) tile[p][v] = Fma(input, taps[t], tile[p][v]);
              }
            }
          }
        } else {
          for (int64_t t = 0; t < w.kernel; ++t) {
            JAX_DEVOPS_UNROLL for (int p = 0; p < P; ++p) {
              const T* input = pixel(left + p * w.stride + t * w.dilation);
              JAX_DEVOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
                tile[p][v] = Fma(LoadChannels(input, v), LoadChannels(weights + t * next_tap, v),
                                 tile[p][v]);
              }
            }
          }
        }
      }
      if (prefetches) {
        constexpr int kInputs = P * Max(kStride, 1);
        const T* input = newest_row + (left + 2 * kInputs) * next_pixel + c;
        JAX_DEVOPS_UNROLL for (int e = 0; e < kInputs; ++e)
            __builtin_prefetch(input + e * next_pixel);
        JAX_DEVOPS_UNROLL for (int p = 0; p < P; ++p) {
          __builtin_prefetch(output.out.At<T>(j + 2 * P + p, c), 1);
        }
      }
      if constexpr (kUnzips<T>) {
        JAX_DEVOPS_UNROLL for (int p = 0; p < P; ++p) {
          const Vec<T> even = tile[p][0], odd = tile[p][1];
          tile[p][0] = Shuffle<Zip<0>>(even, odd);
          tile[p][1] = Shuffle<Zip<1>>(even, odd);
        }
      }
      Emit<T>(tile, output, j, c);
    }
  }
}

template <class T>
auto ChooseKernel(const ops::WindowAxis& w) {
  if (w.output < kPixels) return ConvolveRow<T, 1, 0, 0>;
  if (w.kernel == 3 && w.dilation == 1 && w.stride == 1) return ConvolveRow<T, kPixels, 3, 1>;
  if (w.kernel == 3 && w.dilation == 1 && w.stride == 2) return ConvolveRow<T, kPixels, 3, 2>;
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
  const int64_t pieces = Max(width / kPiece, 1), tasks = conv.images * height * pieces;
  WithFloatType(conv.x.start.dtype, [&]<class T>() {
    const auto kernel = ChooseKernel<T>(conv.window.w);
    const double nanoseconds = 2 * FmaNanoseconds<T>(conv.multiply_adds()) +
                               StreamNanoseconds(2.0 * conv.pixels() * conv.groups * sizeof(T));
    ParallelRanges(pool, tasks, nanoseconds / tasks, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t row = task / pieces, piece = task % pieces, first = piece * kPiece;
        kernel(conv, row / height, row % height,
               {first, piece + 1 < pieces ? kPiece : width - first});
      }
    });
  });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
