// The three transforms, with vectors along channels or filters. Each applies its one-dimensional
// form to the columns of a tile and then to the rows.
#include "cpu/kernels/conv/band.h"
#include "cpu/kernels/conv/winograd.h"
#include "cpu/kernels/gemm/epilogue.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products::winograd {
namespace {

constexpr int kWidth = kLanes<float>;

// The points are 0, a, -a, b, -b and infinity. These lose less than half as much to rounding as
// the usual 1 and 2, and their powers are exact.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;

JAX_DEVOPS_SIMD Floats Mad(float factor, Floats x, Floats y) { return Fma(Splat(factor), x, y); }

struct TransformedLine {
  Floats at[kInputs];
};

// Fewer taps than three are the last ones, and need only the last inputs and points.
template <int kTaps>
constexpr int kFirst = kInputs - InputsOf(kTaps);

template <int kTaps>
JAX_DEVOPS_SIMD TransformedLine LoadLine(const float* from, int64_t step) {
  TransformedLine line{};
  JAX_DEVOPS_UNROLL for (int i = kFirst<kTaps>; i < kInputs; ++i) {
    line.at[i] = Load(from + (i - kFirst<kTaps>)*step);
  }
  return line;
}

template <int kTaps>
JAX_DEVOPS_SIMD void StoreLine(float* to, int64_t step, const TransformedLine& line) {
  JAX_DEVOPS_UNROLL for (int i = kFirst<kTaps>; i < kInputs; ++i) {
    Store(to + (i - kFirst<kTaps>)*step, line.at[i]);
  }
}

template <int kTaps>
JAX_DEVOPS_SIMD TransformedLine InputLine(const TransformedLine& line) {
  if constexpr (kTaps == 1) return line;
  const auto& d = line.at;
  const Floats even_a = Mad(-kB2, d[2], d[4]), odd_a = Mad(-kB2, d[1], d[3]);
  const Floats even_b = Mad(-kA2, d[2], d[4]), odd_b = Mad(-kA2, d[1], d[3]);
  return {{Mad(-kA2, Mad(-kB2, d[0], d[2]), even_a), Mad(kA, odd_a, even_a),
           Mad(-kA, odd_a, even_a), Mad(kB, odd_b, even_b), Mad(-kB, odd_b, even_b),
           Mad(-kA2, odd_a, Mad(-kB2, d[3], d[5]))}};
}

// The filter as a polynomial, at each point. OutputLine holds the factors that this leaves out.
JAX_DEVOPS_SIMD TransformedLine WeightLine(Floats g0, Floats g1, Floats g2) {
  const Floats even_a = Mad(kA2, g2, g0), even_b = Mad(kB2, g2, g0);
  return {{g0, Mad(kA, g1, even_a), Mad(-kA, g1, even_a), Mad(kB, g1, even_b), Mad(-kB, g1, even_b),
           g2}};
}

template <int kTaps>
JAX_DEVOPS_SIMD void OutputLine(const float* from, int64_t step, Floats (&y)[kOutputs][1]) {
  if constexpr (kTaps == 1) {
    y[0][0] = Load(from);
    return;
  }
  // One over the product of a point's distances to the other finite points.
  constexpr float kAt0 = 1 / (kA2 * kB2);
  constexpr double kAtA = 0.5 / (kA2 * (kA2 - kB2)), kAtB = 0.5 / (kB2 * (kB2 - kA2));
  const TransformedLine line = LoadLine<kTaps>(from, step);
  const auto& m = line.at;
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0][0] = Mad(kAtA, even_a, Mad(kAtB, even_b, kAt0 * m[0]));
  y[1][0] = Mad(kAtA * kA, odd_a, float(kAtB * kB) * odd_b);
  y[2][0] = Mad(kAtA * kA2, even_a, float(kAtB * kB2) * even_b);
  y[3][0] = Mad(kAtA * kA2 * kA, odd_a, Mad(kAtB * kB2 * kB, odd_b, m[5]));
}

// The scale of a tile. Every product of a pixel and a tap is at its largest at the points b and -b,
// or else is on the tile's edge, at 0 or infinity. Those in its corners reach just their own
// output.
template <int H, int W>
JAX_DEVOPS_SIMD Floats ScaleOf(const Points& m) {
  const auto at = [&](int i, int j) JAX_DEVOPS_INLINED {
    if (i < kFirst<H> || j < kFirst<W>) return Floats{};
    return Abs(Load(m[(i - kFirst<H>)*InputsOf(W) + j - kFirst<W>]));
  };
  const auto along = [&](int i) JAX_DEVOPS_INLINED {
    return Max(Max(at(i, 0), at(i, 3)), Max(at(i, 4), at(i, 5)));
  };
  // The transform of the columns would have made the points about that much larger.
  if constexpr (H == 1) return 4.0f * along(5);
  return Max(Max(along(3), along(4)), Max(Max(at(0, 3), at(0, 4)), Max(at(5, 3), at(5, 4))));
}

// Transforms a tile whose pixels have `width` contiguous channels each.
template <int H, int W>
void InputTile(const float* const (&pixels)[kInputs][kInputs], int64_t width, const Inputs& to) {
  constexpr int kRows = InputsOf(H);
  alignas(kLineBytes) float half[kRows][kInputs][kWidth];
  for (int64_t first = 0, block = 0; first < width; first += to.depth, ++block) {
    const Points points = to.From(0, block).points;
    for (int64_t c = 0; c < Min(to.depth, width - first); c += kWidth) {
      for (int j = 0; j < InputsOf(W); ++j) {
        TransformedLine line{};
        JAX_DEVOPS_UNROLL for (int i = 0; i < kRows; ++i) {
          line.at[kFirst<H> + i] = Load(pixels[i][j] + first + c);
        }
        StoreLine<H>(half[0][j], kInputs * kWidth, InputLine<H>(line));
      }
#pragma GCC unroll 1
      for (int i = 0; i < kRows; ++i) {
        StoreLine<W>(points[i * InputsOf(W)] + c, points.stride,
                     InputLine<W>(LoadLine<W>(half[i][0], kWidth)));
      }
    }
  }
}

// Calls body(tiles before, first output, tiles) for runs of at most `most` tiles in a row.
template <class Body>
void ForEachRow(const Convolution& conv, Span tiles, int64_t most, const Body& body) {
  const Tiling tiling(conv);
  for (int64_t done = 0, count; done < tiles.count; done += count) {
    const Pixel corner = tiling.Corner(tiles.first + done);
    count = Min(Min(tiles.count - done, tiling.columns - corner.column / kOutputs), most);
    body(done, corner, count);
  }
}

template <int H, int W>
void InputsAs(const Convolution& conv, Span tiles, const Inputs& to) {
  const ops::WindowAxis &d = conv.window.d, &h = conv.window.h, &w = conv.window.w;
  const Images& x = conv.x;
  const int64_t width = RoundUp(conv.channels, kWidth);
  const bool in_place = x.start.dtype == Dtype::kF32 && x.channel == 1 && width == conv.channels;
  const Scratch<float> padding(width);
  Fill(padding.data(), 0, width);
  const auto row = [&](int64_t done, Pixel corner, int64_t count) {
    const auto transform = [&](const auto& pixel_at) {
      for (int64_t tile = 0; tile < count; ++tile) {
        const float* pixels[kInputs][kInputs];
        for (int i = 0; i < InputsOf(H); ++i) {
          for (int j = 0; j < InputsOf(W); ++j) pixels[i][j] = pixel_at(i, tile * kOutputs + j);
        }
        InputTile<H, W>(pixels, width, to.From(done + tile));
      }
    };
    if (in_place) {
      const int64_t frame = corner.frame * d.stride - d.pad;
      const uint64_t rows = frame >= 0 && frame < d.input ? h.input : 0, columns = w.input;
      const float* const image = x.start.as<float>() + corner.image * x.image;
      return transform([&](int64_t i, int64_t j) -> const float* {
        i += corner.row - h.pad, j += corner.column - w.pad;
        const bool inside = uint64_t(i) < rows && uint64_t(j) < columns;
        return inside ? image + frame * x.frame + i * x.row + j * x.column : padding.data();
      });
    }
    const Box box{{corner.image, 1},
                  {corner.frame, 1},
                  {corner.row, OutputsOf(H)},
                  {corner.column, count * kOutputs}};
    const Band<float> band(x, conv.window, box, width, BandLayout::kInterleaved);
    band.Load({0, conv.channels});
    const int64_t pitch = band.PixelOffset({0, 0, 1, 0});
    transform([&](int64_t i, int64_t j) { return band.data() + i * pitch + j * width; });
  };
  ForEachRow(conv, tiles, 16, row);
}

template <int H, int W>
void WeightsAs(const Convolution& conv, Span filters, Span channels, const Points& to,
               int64_t first_row, int64_t depth) {
  constexpr int kTaps = H * W;
  const Scratch<float> packed(Panels<float>::Size(kTaps * channels.count, filters.count));
  Panels<float> taps{packed.data(), kTaps * channels.count, filters.count};
  // Whether each channel has its taps together. With more frames, those lie between channels.
  const bool dense = conv.w.column == 1 && (H == 1 || conv.w.row == W);
  if (dense && !conv.HasDenseFilters()) {
    for (int64_t c = 0; c < channels.count; ++c) {
      taps.Pack({conv.w.At(0, filters.first, channels.first + c).start, 1, conv.w.filter},
                kTaps * c, kTaps);
    }
  } else {
    PackWeights(conv, 0, filters.first, channels, taps);
  }
  const int64_t stride = to.stride;
  for (int64_t f = 0; f < filters.count; f += kPanel<float>) {
    const int64_t width = taps.Width(f), tap = dense ? width : channels.count * width;
    for (int64_t c = 0; c < channels.count; ++c) {
      for (int64_t v = 0; v < width; v += kWidth) {
        const float* g = taps.Panel(f) + c * (dense ? kTaps : 1) * width + v;
        float* u = to.data + f * depth + (first_row + c) * width + v;
        const auto weight = [&](int i, int j) JAX_DEVOPS_INLINED {
          i -= 3 - H, j -= 3 - W;
          return i < 0 || j < 0 ? Floats{} : Load(g + (i * W + j) * tap);
        };
        TransformedLine half[3];
        JAX_DEVOPS_UNROLL for (int j = 0; j < 3; ++j) {
          half[j] = WeightLine(weight(0, j), weight(1, j), weight(2, j));
        }
        JAX_DEVOPS_UNROLL for (int i = kFirst<H>; i < kInputs; ++i) {
          StoreLine<W>(u + (i - kFirst<H>)*InputsOf(W) * stride, stride,
                       WeightLine(half[0].at[i], half[1].at[i], half[2].at[i]));
        }
      }
    }
  }
}

template <int H, int W>
void OutputsAs(const Convolution& conv, Span tiles, Span filters, const Points& from,
               SpoiledTiles& spoiled) {
  constexpr int kRows = OutputsOf(H);
  constexpr int64_t kMostTiles = 32 / kRows;  // Keeps the buffer in or near L1.
  const int64_t width = RoundUp(filters.count, kWidth), pitch = kMostTiles * kOutputs * width;
  const Scratch<float> buffer(kRows * pitch + width);
  float* const scales = &buffer[kRows * pitch];
  const auto row = [&](int64_t done, Pixel first, int64_t count) {
    const auto [n, k, i, j] = first;
    alignas(kLineBytes) float half[kOutputs][kInputs][kWidth];
    const int64_t rows = Min(conv.window.h.output - i, kRows);
    for (int64_t tile = 0; tile < count; ++tile) {
      const Pixel corner{n, k, i, j + tile * kOutputs};
      const int64_t columns = Min(conv.window.w.output - corner.column, kOutputs);
      const TileSums sums{&buffer[tile * kOutputs * width], pitch, width, rows, columns};
      Floats check{};      // Stays 0 while everything is finite.
      Floats shortfall{};  // Stays 0 while no output is faint.
      Floats dimness{};
      for (int64_t f = 0; f < width; f += kWidth) {
        const Points m = from + ((done + tile) * width + f);
        Floats y[kOutputs][1];
        for (int c = 0; c < InputsOf(W); ++c) {
          OutputLine<H>(m[c], InputsOf(W) * m.stride, y);
          JAX_DEVOPS_UNROLL for (int r = 0; r < kRows; ++r) Store(half[r][c], y[r][0]);
        }
        const Floats scale = ScaleOf<H, W>(m);
        Store(scales + f, scale);
        Floats least[kOutputs] = {scale, scale, scale, scale};
#pragma GCC unroll 1
        for (int r = 0; r < rows; ++r) {
          OutputLine<W>(half[r][0], kWidth, y);
          check = Mad(0, (y[0][0] + y[1][0]) + (y[2][0] + y[3][0]), check);
          JAX_DEVOPS_UNROLL for (int c = 0; c < kOutputs; ++c) {
            Store(sums.data + r * pitch + c * width + f, y[c][0]);
            least[c] = Min(least[c], Abs(y[c][0]));
          }
        }
        JAX_DEVOPS_UNROLL for (int c = 1; c < kOutputs; ++c) {
          if (c < columns) least[0] = Min(least[0], least[c]);
        }
        shortfall = Max(shortfall, Mad(kFaint, scale, -least[0]));
        dimness += Mad(kDim, scale, -least[0]);
      }
      const bool dim = ReduceSum(dimness) > 0;
      if (!dim && ReduceSum(check + shortfall) == 0) continue;
      if (ReduceSum(check) != 0 || (dim && HasSmallWindow(conv, corner, filters, scales, sums)) ||
          !SettleFaintOutputs(conv, corner, filters, scales, sums)) {
        spoiled.Mark(tiles.first + done + tile);
      }
    }
    const int64_t pixels = Min(count * kOutputs, conv.window.w.output - j);
    for (int64_t r = 0; r < rows; ++r) {
      Finish(&buffer[r * pitch], width, pixels, filters.count,
             conv.OutputAt({n, k, i + r, j}, filters.first));
    }
  };
  ForEachRow(conv, tiles, kMostTiles, row);
}

// Calls body.operator()<H, W>() with the rows and columns of the window.
template <class Body>
void WithWindow(const Convolution& conv, const Body& body) {
  if (conv.window.h.kernel == 1) return body.template operator()<1, 3>();
  if (conv.window.h.kernel == 2) return body.template operator()<2, 2>();
  body.template operator()<3, 3>();
}

}  // namespace

void TransformInputs(const Convolution& conv, Span tiles, const Inputs& to) {
  WithWindow(conv, [&]<int H, int W>() { InputsAs<H, W>(conv, tiles, to); });
}

void TransformWeights(const Convolution& conv, Span filters, Span channels, const Points& to,
                      int64_t first_row, int64_t depth) {
  WithWindow(conv, [&]<int H, int W>() {
    WeightsAs<H, W>(conv, filters, channels, to, first_row, depth);
  });
}

void TransformOutputs(const Convolution& conv, Span tiles, Span filters, const Points& from,
                      SpoiledTiles& spoiled) {
  WithWindow(conv, [&]<int H, int W>() { OutputsAs<H, W>(conv, tiles, filters, from, spoiled); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products::winograd
