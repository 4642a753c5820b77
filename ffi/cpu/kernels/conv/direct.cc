// Convolution as the product [pixels, channels x taps] @ [channels x taps, filters]. The left
// operand is never built: tables of offsets lead the micro-kernel through a band of the input.
// A task owns a box of pixels and a block of filters, and goes through the channels in blocks.
#include "cpu/kernels/conv/band.h"
#include "cpu/kernels/gemm/pairs.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {
namespace {

// Pairs the channels of a band, for bfloat16 dot products; see pairs.h.
template <class F>
void PairChannels(const Band<F>& band, bool interleaved, int64_t channels, F* to) {
  if constexpr (std::is_same_v<F, float>) {
    if (interleaved) return PairNeighbours(band.data(), band.size(), to);
    PairRuns(band.data(), channels, band.channel_stride(), to);
  }
}

template <class F>
void ConvolveBox(const Convolution& conv, const Box& box, int64_t group, Span filters,
                 const Parts& channels) {
  const bool interleaved = conv.x.channel == 1, dense = conv.HasDenseFilters();
  const bool paired = UsesPairs(conv.x.start.dtype) && conv.channels % 2 == 0;
  const int64_t pixels = box.pixels(), depth = channels.size * conv.taps();
  const int64_t width = RoundUp(filters.count, kLanes<F>);
  const int64_t first_filter = group * conv.filters + filters.first;
  const Parts parts = Cut(filters.count, BlockColumns<F>(depth), kPanel<F>);
  const Band<F> band(conv.x, conv.window, box, channels.size,
                     interleaved ? BandLayout::kInterleaved : BandLayout::kPlanar);
  const Scratch<F> packed(Panels<F>::Size(depth, parts.size)), sums(pixels * width);
  const Scratch<F> pairs(paired ? band.size() / 2 + kLanes<F> : 0);
  const Scratch<int64_t> offsets(pixels + 2 * depth + Unpacked::kAhead);
  int64_t *const rows = offsets.data(), *const steps = rows + pixels;
  // Pairing the channels of an interleaved band halves every distance in it.
  const bool halved = paired && interleaved;
  band.ListPixels(rows);
  for (int64_t i = 0; halved && i < pixels; ++i) rows[i] /= 2;

  const bool even = conv.EvenRun(box) == pixels;
  for (int64_t block = 0; block < channels.count; ++block) {
    const Span span = SpanOf(channels, block);
    band.Load({group * conv.channels + span.first, span.count});
    if (paired) PairChannels(band, interleaved, span.count, pairs.data());
    if (block == 0 || span.count < channels.size) {
      band.ListTaps(paired && !halved ? span.count / 2 : span.count, dense, steps);
      for (int64_t k = 0, kept = 0; halved && k < span.count * conv.taps(); ++k) {
        if (steps[k] % 2 == 0) steps[kept++] = steps[k] / 2;
      }
    }
    for (int64_t part = 0; part < parts.count; ++part) {
      const int64_t f = parts.Begin(part);
      Panels<F> right{packed.data(), span.count * conv.taps(), parts.Size(part)};
      if (HidesPacking(pixels, conv.x.start.dtype)) right.unpacked.rows = steps + depth;
      PackWeights(conv, group, filters.first + f, span, right);
      if (paired) right.Pair(dense ? conv.taps() : 1);
      const Output output =
          conv.OutputAt(box.images.first, first_filter + f, box.rows.first, box.columns.first);
      Multiply<F>({paired ? pairs.data() : band.data(), 0, rows, steps}, pixels, right,
                  {&sums[f], width, block > 0},
                  even && block + 1 == channels.count ? &output : nullptr);
    }
  }
  if (even) return;
  conv.ForEachRun(box, [&](int64_t pixel, int64_t count, int64_t n, int64_t i) {
    Finish(&sums[pixel * width], width, count, filters.count,
           conv.OutputAt(n, first_filter, i, box.columns.first));
  });
}

template <class F>
void ConvolveAs(const Convolution& conv, const Pool& pool) {
  // Enough to repay packing the weights, while the band and the sums stay in L2.
  constexpr int64_t kMostPixels = 512;
  constexpr int64_t kMostFilters = 256;
  // The channels of a photo stay together. Whole vectors copy fastest; an even count can be paired.
  const int64_t fit = Max(kBlockDepth<F> / conv.taps(), 4);
  const int64_t unit = fit >= 2 * kLanes<F> ? kLanes<F> : 2;
  const Parts channels = Cut(conv.channels, Min(fit, kBlockDepth<F> / 4) / unit * unit, unit);
  const double nanoseconds =
      FmaNanoseconds<F>((conv.pixels() + 8.0) * conv.groups * RoundUp(conv.filters, kLanes<F>) *
                        (conv.channels * conv.taps() + 16));
  const auto cut_pixels = [&](int64_t most) { return Boxes(conv, most); };
  const auto cut_filters = [&](int64_t most) { return Cut(conv.filters, most, kPanel<F>); };
  const Grid most{Min(conv.pixels(), kMostPixels), Min(conv.filters, kMostFilters)};
  const Grid grid =
      ChooseGrid(most, conv.groups, UsefulThreads(pool, nanoseconds), cut_pixels, cut_filters);
  const Boxes boxes = cut_pixels(grid.rows);
  const Parts filters = cut_filters(grid.columns);
  const int64_t tasks = boxes.count * conv.groups * filters.count;
  ParallelRanges(pool, tasks, nanoseconds / tasks, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task / filters.count;
      ConvolveBox<F>(conv, boxes[block / conv.groups], block % conv.groups,
                     SpanOf(filters, task % filters.count), channels);
    }
  });
}

}  // namespace

void ConvolveDirect(const Convolution& conv, const Pool& pool) {
  WithComputeType(conv.x.start.dtype, [&]<class F>() { ConvolveAs<F>(conv, pool); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
