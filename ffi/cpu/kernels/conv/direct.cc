// Convolution as the product [pixels, channels x taps] @ [channels x taps, filters]. The left
// operand is never built: tables of offsets lead the micro-kernel through a band of the input.
// A task owns a box of pixels and a block of filters, and goes through the channels in blocks.
#include "cpu/kernels/conv/band.h"
#include "cpu/kernels/conv/phases.h"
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
Parts ChannelBlocks(const Convolution& conv) {
  // The channels of a photo stay together. Whole vectors copy fastest; an even count can be paired.
  const int64_t fit = Max(kBlockDepth<F> / conv.taps(), 4);
  const int64_t unit = fit >= 2 * kLanes<F> ? kLanes<F> : 2;
  return Cut(conv.channels, Min(fit, kBlockDepth<F> / 4) / unit * unit, unit);
}

// Computes [pixels, filters]. With an output, the totals go there and the sums are left undefined.
template <class F>
void SumBox(const Convolution& conv, const Box& box, int64_t group, Span filters,
            const Sums<F>& sums, const Output* output) {
  const Parts channels = ChannelBlocks<F>(conv);
  const bool interleaved = conv.x.channel == 1, dense = conv.HasDenseFilters();
  const bool paired = UsesPairs(conv.x.start.dtype) && conv.channels % 2 == 0;
  const int64_t pixels = box.pixels(), depth = channels.size * conv.taps();
  const Parts parts = Cut(filters.count, BlockColumns<F>(depth), kPanel<F>);
  const Band<F> band(conv.x, conv.window, box, channels.size,
                     interleaved ? BandLayout::kInterleaved : BandLayout::kPlanar);
  const Scratch<F> packed(Panels<F>::Size(depth, parts.size));
  const Scratch<F> pairs(paired ? band.size() / 2 + kLanes<F> : 0);
  const Scratch<int64_t> offsets(pixels + 2 * depth + Unpacked::kAhead);
  int64_t *const rows = offsets.data(), *const steps = rows + pixels;
  // Pairing the channels of an interleaved band halves every distance in it.
  const bool halved = paired && interleaved;
  band.ListPixels(rows);
  for (int64_t i = 0; halved && i < pixels; ++i) rows[i] /= 2;

  for (int64_t block = 0; block < channels.count; ++block) {
    const Span span = SpanOf(channels, block);
    band.Load({group * conv.channels + span.first, span.count});
    if (paired) PairChannels(band, interleaved, span.count, pairs.data());
    if (block == 0 || span.count < channels.size) {
      band.ListTaps(conv.window, paired && !halved ? span.count / 2 : span.count, dense, steps);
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
      const bool finishes = output && block + 1 == channels.count;
      const Output part_output = finishes ? output->From(0, f) : Output{};
      Multiply<F>({paired ? pairs.data() : band.data(), 0, rows, steps}, pixels, right,
                  {sums.data + f, sums.stride, block > 0}, finishes ? &part_output : nullptr);
    }
  }
}

// Computes phases that take turns along the rows of a box, whose sums take turns likewise. The box
// is one of the first phase, so may hold a last column that the others lack.
template <class F>
void ConvolveRows(const Phases& phases, const Box& box, int64_t group, Span filters) {
  const int64_t width = RoundUp(filters.count, kLanes<F>), stride = phases.count * width;
  const int64_t first_filter = group * phases.all->filters + filters.first;
  const Scratch<F> sums(box.pixels() * stride);
  const auto [merged, results] = MergedRows(phases, box);
  const int64_t run = phases.count == 1 ? merged.EvenRun(box) : results.columns.count;
  if (phases.count == 1 && run == box.pixels()) {
    const Output output = merged.OutputAt(box.first(), first_filter);
    return SumBox<F>(merged, box, group, filters, {sums.data(), width}, &output);
  }
  for (int64_t phase = 0; phase < phases.count; ++phase) {
    SumBox<F>(phases.all[phase], box, group, filters, {&sums[phase * width], stride}, nullptr);
  }
  results.ForEachRun(run, [&](int64_t pixel, Pixel first) {
    Finish(&sums[pixel / results.columns.count * box.columns.count * stride], width, run,
           filters.count, merged.OutputAt(first, first_filter));
  });
}

template <class F>
void ConvolveAs(const Phases& phases, const Pool& pool) {
  // Enough to repay packing the weights, while the band and the sums stay in L2.
  constexpr int64_t kMostPixels = 512;
  constexpr int64_t kMostFilters = 256;
  const Convolution& conv = *phases.all;
  double nanoseconds = 0;
  for (const Convolution& phase : phases) {
    nanoseconds +=
        FmaNanoseconds<F>((phase.pixels() + 8.0) * conv.groups * RoundUp(conv.filters, kLanes<F>) *
                          (conv.channels * phase.taps() + 16));
  }
  const auto cut_pixels = [&](int64_t most) { return Boxes(conv, most); };
  const auto cut_filters = [&](int64_t most) { return Cut(conv.filters, most, kPanel<F>); };
  const int64_t most_filters = Min(conv.filters, Max(kMostFilters / phases.across, kPanel<F>));
  const int64_t most_pixels =
      Clamp(kMostPixels * kMostFilters / (phases.across * most_filters), kTileRows, kMostPixels);
  // Phases of other rows and frames are tasks of their own.
  const int64_t copies = conv.groups * phases.runs();
  const Grid grid = ChooseGrid({Min(conv.pixels(), most_pixels), most_filters}, copies,
                               UsefulThreads(pool, nanoseconds), cut_pixels, cut_filters);
  const Boxes boxes = cut_pixels(grid.rows);
  const Parts filters = cut_filters(grid.columns);
  const int64_t tasks = boxes.count * copies * filters.count;
  ParallelRanges(pool, tasks, nanoseconds / tasks, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task / filters.count, copy = block % copies;
      const Phases row = phases.Run(copy / conv.groups);
      const Box box = boxes[block / copies].Within(row.all->window);
      if (box.pixels() == 0) continue;
      ConvolveRows<F>(row, box, copy % conv.groups, SpanOf(filters, task % filters.count));
    }
  });
}

}  // namespace

void ConvolveDirect(const Phases& phases, const Pool& pool) {
  WithComputeType(phases.all->x.start.dtype, [&]<class F>() { ConvolveAs<F>(phases, pool); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
