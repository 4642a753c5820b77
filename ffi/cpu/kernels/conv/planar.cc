// Convolution with vectors along pixels, for groups with few filters. In a flat band every tap is
// one fixed offset, so a vector runs on from the end of a row into the next, and narrow images
// fill it too. The sums that this gives for the padding between rows are dropped.
#include "cpu/kernels/conv/band.h"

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
void MultiplyPlane(const Plane<F>& plane) {
  for (int64_t pixel = 0; pixel < plane.length; pixel += kVectors[R] * kLanes<F>) {
    MultiplyPixels<R, kVectors[R]>(plane, pixel);
  }
}

// `weights` are dense, as [groups, filters, channels, taps].
template <class F>
void ConvolveBox(const Convolution& conv, const F* weights, const Box& box, Span groups,
                 const Parts& channels) {
  constexpr decltype(&MultiplyPlane<1, F>) kKernels[] = {MultiplyPlane<1>, MultiplyPlane<2>,
                                                         MultiplyPlane<3>, MultiplyPlane<4>};
  const Band<F> band(conv.x, conv.window, box, groups.count * channels.size, BandLayout::kFlat);
  const int64_t taps = conv.taps(), filter_size = conv.channels * taps;
  const int64_t length = band.Pixel(box.images.count - 1, box.rows.count - 1, box.columns.count);
  const int64_t stride = RoundUp(length, kLanes<F>) + Band<F>::kSlack;
  const int64_t first_filter = groups.first * conv.filters, filters = groups.count * conv.filters;
  const Scratch<F> sums(filters * stride);
  const Scratch<int64_t> steps(channels.size * taps);
  band.ListTaps(channels.size, true, steps.data());

  const Parts tiles = Cut(conv.filters, kMostFilters);
  for (int64_t block = 0; block < channels.count; ++block) {
    // Several groups come together only if each is one block.
    const Span span = SpanOf(channels, block);
    band.Load({groups.first * conv.channels + span.first, groups.count * span.count});
    for (int64_t group = 0; group < groups.count; ++group) {
      for (int64_t tile = 0; tile < tiles.count; ++tile) {
        const int64_t f = group * conv.filters + tiles.Begin(tile);
        kKernels[tiles.Size(tile) - 1](
            {band.data() + group * span.count * band.channel_stride(),
             steps.data(),
             span.count * taps,
             length,
             weights + (first_filter + f) * filter_size + span.first * taps,
             filter_size,
             {&sums[f * stride], stride, block > 0}});
      }
    }
  }

  for (int64_t n = 0; n < box.images.count; ++n) {
    const auto at = [&](int64_t f, int64_t i) {
      return conv
          .OutputAt(box.images.first + n, first_filter + f, box.rows.first + i, box.columns.first)
          .Transposed();
    };
    if (conv.y.channel < conv.y.column) {
      for (int64_t i = 0; i < box.rows.count; ++i) {
        Finish(&sums[band.Pixel(n, i, 0)], stride, filters, box.columns.count, at(0, i));
      }
      continue;
    }
    for (int64_t f = 0; f < filters; ++f) {
      Output plane = at(f, 0);
      plane.out.row = plane.addend.row = conv.y.row;
      plane.bias.row = 0;
      Finish(&sums[f * stride + band.Pixel(n, 0, 0)], band.Pixel(0, 1, 0), box.rows.count,
             box.columns.count, plane);
    }
  }
}

template <class F>
void GatherWeights(const Convolution& conv, F* to) {
  const int64_t taps = conv.taps();
  WithFloatType(conv.w.start.dtype, [&]<class T>() {
    for (int64_t filter = 0; filter < conv.groups * conv.filters; ++filter) {
      const T* from = conv.w.Tap(filter / conv.filters, filter % conv.filters, 0, 0, 0).At<T>(0, 0);
      for (int64_t c = 0; c < conv.channels; ++c, from += conv.w.channel, to += taps) {
        for (int64_t i = 0, tap = 0; i < conv.window.h.kernel; ++i) {
          for (int64_t j = 0; j < conv.window.w.kernel; ++j) {
            to[tap++] = Widen(from[i * conv.w.row + j * conv.w.column]);
          }
        }
      }
    }
  });
}

template <class F>
void ConvolveAs(const Convolution& conv, const Pool& pool) {
  // A whole cache line of an input with channels last.
  constexpr int64_t kChannels = 16;
  // The band and the sums of that many channels stay in L2.
  constexpr int64_t kMostPixels = 1024;
  const int64_t filter_size = conv.channels * conv.taps();
  const bool in_place = conv.w.start.dtype == kDtypeOf<F> && conv.HasDenseFilters() &&
                        conv.w.filter == filter_size && conv.w.group == conv.filters * filter_size;
  const Scratch<F> copy(in_place ? 0 : conv.groups * conv.filters * filter_size);
  if (!in_place) GatherWeights(conv, copy.data());
  const F* weights = in_place ? conv.w.start.as<F>() : copy.data();

  const Parts channels = Cut(conv.channels, kChannels);
  const Parts groups = Cut(conv.groups, kChannels / Max(conv.channels, conv.filters));
  const double nanoseconds = FmaNanoseconds<F>(conv.multiply_adds()) +
                             StreamNanoseconds(2.0 * conv.pixels() * conv.groups *
                                               (conv.channels + conv.filters) * sizeof(F));
  const int threads = UsefulThreads(pool, nanoseconds);
  const int64_t share = conv.pixels() / CeilDiv(threads == 1 ? 1 : 4 * threads, groups.count);
  const int64_t image = conv.window.h.output * conv.window.w.output;
  const Boxes boxes(conv, Min(image, Clamp(share, Band<F>::kSlack, kMostPixels)));
  const int64_t tasks = boxes.count * groups.count;
  ParallelRanges(pool, tasks, nanoseconds / tasks, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      ConvolveBox(conv, weights, boxes[task / groups.count], SpanOf(groups, task % groups.count),
                  channels);
    }
  });
}

}  // namespace

void ConvolvePlanar(const Convolution& conv, const Pool& pool) {
  WithComputeType(conv.x.start.dtype, [&]<class F>() { ConvolveAs<F>(conv, pool); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
