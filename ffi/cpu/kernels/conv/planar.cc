// Convolution with vectors along pixels, for groups with few filters. In a flat band every tap is
// one fixed offset, so a vector runs on from the end of a row into the next, and narrow images
// fill it too. The sums that this gives for the padding between rows are dropped.
#include "cpu/kernels/conv/band.h"
#include "cpu/kernels/gemm/lookahead.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {
namespace {

constexpr int kMostFilters = 4;
// Vectors of pixels in a tile of that many filters: 8 to 12 sums hide the latency of an FMA.
constexpr int kVectors[kMostFilters + 1] = {0, 8, 4, 3, kRegisters / 8};

template <class F>
struct Plane {
  const F* x;
  const int64_t* steps;
  int64_t depth, length;
  const F* weights;
  int64_t weight_stride;
  Sums<F> sums;
};

template <int R, int V, class F>
JAX_DEVOPS_SIMD void MultiplyPixels(const Plane<F>& plane, int64_t pixel) {
  Vec<F> tile[R][V] = {};
  for (int64_t k = 0; k < plane.depth; ++k) {
    const F* x = plane.x + pixel + plane.steps[k];
    Vec<F> weights[R];
    JAX_DEVOPS_UNROLL for (int r = 0; r < R; ++r) {
      weights[r] = Splat(plane.weights[r * plane.weight_stride + k]);
    }
    JAX_DEVOPS_UNROLL for (int v = 0; v < V; ++v) {
      const Vec<F> input = Load(x + v * kLanes<F>);
      JAX_DEVOPS_UNROLL for (int r = 0; r < R; ++r) tile[r][v] = Fma(weights[r], input, tile[r][v]);
    }
  }
  JAX_DEVOPS_UNROLL for (int r = 0; r < R; ++r) {
    JAX_DEVOPS_UNROLL for (int v = 0; v < V; ++v) {
      F* sum = plane.sums.data + r * plane.sums.stride + pixel + v * kLanes<F>;
      Store(sum, plane.sums.started ? tile[r][v] + Load(sum) : tile[r][v]);
    }
  }
}

template <int R, class F>
void MultiplyPlane(const Plane<F>& plane, Lookahead& inputs, Lookahead& results) {
  for (int64_t pixel = 0; pixel < plane.length; pixel += kVectors[R] * kLanes<F>) {
    inputs.Step();
    results.Step();
    MultiplyPixels<R, kVectors[R]>(plane, pixel);
  }
}

// Writes the sums of some filters, `stride` apart, in which pixels lie as they do in the band.
template <class F>
void FinishPlanes(const Convolution& conv, const Box& box, const Band<F>& band, Span filters,
                  const F* sums, int64_t stride) {
  const int64_t pitch = band.PixelOffset({0, 0, 1, 0});
  for (int64_t k = 0; k < box.frames.count; ++k, sums += band.PixelOffset({0, 1, 0, 0})) {
    const auto at = [&](int64_t f, int64_t i) {
      const Pixel pixel{box.images.first, box.frames.first + k, box.rows.first + i,
                        box.columns.first};
      return conv.OutputAt(pixel, filters.first + f).Transposed();
    };
    if (conv.y.channel < conv.y.column) {
      for (int64_t i = 0; i < box.rows.count; ++i) {
        Finish(sums + i * pitch, stride, filters.count, box.columns.count, at(0, i));
      }
      continue;
    }
    for (int64_t f = 0; f < filters.count; ++f) {
      Output plane = at(f, 0);
      plane.out.row = conv.y.row;
      plane.addend.row = conv.residual.row;
      plane.bias.row = 0;
      Finish(sums + f * stride, pitch, box.rows.count, box.columns.count, plane);
    }
  }
}

// Rows of some channels of an image with channels first, which are one run for each channel.
Lookahead RowsAhead(const Images& images, int64_t n, Span channels, Span rows) {
  return {{images.At({n, 0, rows.first, 0}, channels.first), images.channel, 1},
          channels.count,
          rows.count * images.row};
}

// Works on a box within one image, `together` groups at a time, which is more than 1 only if the
// channels are one block. `weights` are dense, as [groups, filters, channels, taps].
template <class F>
void ConvolveBox(const Convolution& conv, const F* weights, const Box& box, Span groups,
                 int64_t together, const Parts& channels) {
  constexpr decltype(&MultiplyPlane<1, F>) kKernels[] = {MultiplyPlane<1>, MultiplyPlane<2>,
                                                         MultiplyPlane<3>, MultiplyPlane<4>};
  const Band<F> band(conv.x, conv.window, box, together * channels.size, BandLayout::kFlat);
  const int64_t taps = conv.taps(), filter_size = conv.channels * taps;
  const int64_t length =
      band.PixelOffset({0, box.frames.count - 1, box.rows.count - 1, box.columns.count});
  const int64_t stride = RoundUp(length, kLanes<F>) + Band<F>::kSlack;
  const Scratch<F> sums(together * conv.filters * stride);
  const Scratch<int64_t> steps(channels.size * taps);
  band.ListTaps(channels.size, true, steps.data());
  const Parts tiles = Cut(conv.filters, kMostFilters);
  const int64_t calls = together * tiles.count * CeilDiv(length, kVectors[tiles.size] * kLanes<F>);
  // Where planes are long streams, memory works on the next while the FMAs work on this one.
  constexpr int64_t kLongPlane = 512;
  const bool streams = length >= kLongPlane && conv.x.column == 1 && conv.y.column == 1 &&
                       conv.window.rank < 3 && conv.window.h.stride <= 2 &&
                       box.columns.count == conv.window.w.output;
  const int64_t top = Clamp(box.rows.first * conv.window.h.stride, 0, conv.window.h.input);
  const Span input_rows{top, Min(box.rows.count * conv.window.h.stride, conv.window.h.input - top)};

  for (int64_t first = groups.first, end = first + groups.count; first < end; first += together) {
    const int64_t count = Min(together, end - first);
    const Span filters{first * conv.filters, count * conv.filters};
    Lookahead inputs, results;
    if (streams) results = RowsAhead(conv.y, box.images.first, filters, box.rows);
    results.Spread(calls * channels.count);
    for (int64_t block = 0; block < channels.count; ++block) {
      const Span span = SpanOf(channels, block);
      const Span loaded{first * conv.channels + span.first, count * span.count};
      band.Load(loaded);
      const int64_t next = loaded.first + loaded.count;
      if (streams) {
        inputs = RowsAhead(conv.x, box.images.first,
                           {next, Min(loaded.count, end * conv.channels - next)}, input_rows);
      }
      inputs.Spread(calls);
      for (int64_t group = 0; group < count; ++group) {
        for (int64_t tile = 0; tile < tiles.count; ++tile) {
          const int64_t f = group * conv.filters + tiles.Begin(tile);
          const Plane<F> plane{band.data() + group * span.count * band.channel_stride(),
                               steps.data(),
                               span.count * taps,
                               length,
                               weights + (filters.first + f) * filter_size + span.first * taps,
                               filter_size,
                               {&sums[f * stride], stride, block > 0}};
          kKernels[tiles.Size(tile) - 1](plane, inputs, results);
        }
      }
    }
    FinishPlanes(conv, box, band, filters, sums.data(), stride);
  }
}

template <class F>
void GatherWeights(const Convolution& conv, F* to) {
  const int64_t taps = conv.taps();
  WithFloatType(conv.w.start.dtype, [&]<class T>() {
    for (int64_t filter = 0; filter < conv.groups * conv.filters; ++filter) {
      const T* from = conv.w.At(filter / conv.filters, filter % conv.filters, 0).start.as<T>();
      for (int64_t c = 0; c < conv.channels; ++c, from += conv.w.channel, to += taps) {
        ForEachTap(conv.window,
                   [&](int64_t index, Tap tap) { to[index] = Widen(from[conv.w.Offset(tap)]); });
      }
    }
  });
}

template <class F>
void ConvolveAs(const Convolution& conv, const Pool& pool) {
  // A whole cache line of an input with channels last.
  constexpr int64_t kChannels = 16;
  // Over all channels, so that a band stays in L1.
  constexpr int64_t kBandPixels = 4096;
  // Fewer would spend more on the rows that neighbouring bands share than they save.
  constexpr int64_t kLeastPixels = 1024;
  constexpr int64_t kLoadsPerBand = 16;  // Repay setting it up.
  const int64_t filter_size = conv.channels * conv.taps();
  const bool in_place = conv.w.start.dtype == kDtypeOf<F> && conv.HasDenseFilters() &&
                        conv.w.filter == filter_size && conv.w.group == conv.filters * filter_size;
  const Scratch<F> copy(in_place ? 0 : conv.groups * conv.filters * filter_size);
  if (!in_place) GatherWeights(conv, copy.data());
  const F* weights = in_place ? conv.w.start.as<F>() : copy.data();

  const Parts channels = Cut(conv.channels, kChannels);
  const int64_t widest = Max(channels.size, conv.filters);
  const int64_t image = conv.image_pixels();
  const bool interleaved = conv.x.channel == 1;
  const int64_t together =
      channels.count > 1
          ? 1
          : Clamp(Min(interleaved ? kChannels : kBandPixels / 4 / image, kChannels) / widest, 1,
                  conv.groups);
  const int64_t most_pixels = Max(kBandPixels / (together * widest), kLeastPixels);
  const Parts groups = Cut(conv.groups, together * kLoadsPerBand, together);
  const double nanoseconds = FmaNanoseconds<F>(conv.multiply_adds()) +
                             StreamNanoseconds(2.0 * conv.pixels() * conv.groups *
                                               (conv.channels + conv.filters) * sizeof(F));
  const int threads = UsefulThreads(pool, nanoseconds);
  const int64_t share = conv.pixels() / CeilDiv(threads == 1 ? 1 : 4 * threads, groups.count);
  const Boxes boxes(conv, Min(image, Clamp(share, Band<F>::kSlack, most_pixels)));
  const int64_t tasks = boxes.count * groups.count;
  ParallelRanges(pool, tasks, nanoseconds / tasks, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      ConvolveBox(conv, weights, boxes[task / groups.count], SpanOf(groups, task % groups.count),
                  together, channels);
    }
  });
}

}  // namespace

void ConvolvePlanar(const Convolution& conv, const Pool& pool) {
  WithComputeType(conv.x.start.dtype, [&]<class F>() { ConvolveAs<F>(conv, pool); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
