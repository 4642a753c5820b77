// Chooses a path for each convolution, from its shapes and strides alone.
#include "ops/conv.h"
#include "cpu/kernels/conv/phases.h"
#include "cpu/kernels/gemm/product.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace products {
namespace {

bool IsPointwise(const ops::WindowAxis& axis) {
  return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
}

// One product over all pixels if their channels are contiguous, else one for each image.
void ConvolvePointwise(const Convolution& conv, const Pool& pool) {
  Matrix x = conv.x.Pixels({});
  const Matrix w = conv.w.At(0, 0, 0);
  Output y = conv.OutputAt({});
  const int64_t image = conv.image_pixels();
  if (image == 1) {
    x.row = conv.x.image;
    y.out.row = conv.y.image;
    y.addend.row = conv.residual.image;
  }
  if (conv.y.channel == 1 && conv.x.image == image * x.row && conv.y.image == image * y.out.row &&
      conv.residual.image == image * y.addend.row) {
    return RunProducts({x, w, y, conv.pixels(), conv.filters, conv.channels}, {}, pool, {});
  }
  const Batch<5> images{
      1, conv.images, {conv.images}, {{0}, {conv.x.image}, {conv.residual.image}, {conv.y.image}}};
  RunProducts({w.Transposed(), x.Transposed(), y.Transposed(), conv.filters, image, conv.channels},
              images, pool, {});
}

bool SuitsPointwise(const Convolution& conv) {
  const ops::Window& window = conv.window;
  return conv.groups == 1 && IsPointwise(window.d) && IsPointwise(window.h) &&
         IsPointwise(window.w) && conv.EvenRun(conv.whole()) >= conv.image_pixels() &&
         (conv.y.channel == 1 || conv.y.column == 1) && (conv.w.filter == 1 || conv.w.channel == 1);
}

// Filters that fill no vector, or not two while rows are long beside their padding.
bool SuitsPlanar(const Convolution& conv) {
  return conv.filters < conv.lanes() * (conv.window.w.output >= 16 ? 2 : 1);
}

enum PathIndex { kPointwise, kDepthwise, kPlanar, kWinograd, kDirect };

int ChoosePath(const Phases& phases, const Planner& planner) {
  const auto count = [&](bool (*suits)(const Convolution&)) {
    int64_t found = 0;
    for (const Convolution& conv : phases) found += suits(conv);
    return found;
  };
  const bool pointwise = count(SuitsPointwise) == phases.count;
  const bool depthwise = SuitsDepthwise(*phases.all);
  const auto preferred = [&] {
    if (pointwise) return kPointwise;
    if (depthwise) return kDepthwise;
    if (SuitsPlanar(*phases.all)) return kPlanar;
    // The other phases then share no band, and with channels first write their results one by one.
    const bool one_repays = phases.all->y.channel == 1 && phases.MostTaps() >= 9;
    const int64_t least = one_repays ? 1 : phases.count;
    return count(SuitsWinograd) >= least ? kWinograd : kDirect;
  };
  const Path paths[] = {{"pointwise", pointwise},
                        {"depthwise", depthwise},
                        {"planar", true},
                        {"winograd", count(CanUseWinograd) > 0},
                        {"direct", true}};
  return planner.Choose(paths, {preferred()}).path;
}

void RunPath(int path, const Phases& phases, const Pool& pool) {
  const Convolution& conv = *phases.all;
  if (path == kPointwise) return ConvolvePointwise(conv, pool);
  if (path == kDepthwise) return ConvolveDepthwise(conv, pool);
  if (path == kPlanar) return ConvolvePlanar(phases, pool);
  if (path == kWinograd && CanUseWinograd(conv) && ConvolveWinograd(conv, pool)) return;
  ConvolveDirect(phases, pool);
}

}  // namespace

Convolution Describe(const ops::ConvShape& shape, Address x, Address w, Address y) {
  const ops::Window& window = shape.window;
  const auto images = [&](Address start, int64_t channels, int64_t ops::WindowAxis::* size) {
    const int64_t row = window.w.*size, frame = window.h.*size * row, all = window.d.*size * frame;
    return shape.channels_last
               ? Images{start, all * channels, 1, frame * channels, row * channels, channels}
               : Images{start, all * channels, all, frame, row, 1};
  };
  const int64_t channels = shape.channels / shape.groups, filters = shape.filters / shape.groups;
  const int64_t row = window.w.kernel, frame = window.h.kernel * row;
  const int64_t taps = window.d.kernel * frame, tap = channels * shape.filters;
  return {shape.images,
          shape.groups,
          channels,
          filters,
          window,
          images(x, shape.channels, &ops::WindowAxis::input),
          shape.channels_last
              ? Weights{w, filters, 1, shape.filters, frame * tap, row * tap, tap}
              : Weights{w, filters * channels * taps, channels * taps, taps, frame, row, 1},
          images(y, shape.filters, &ops::WindowAxis::output),
          shape.highest_precision};
}

void ConvolveNothing(const Convolution& conv, const Pool& pool) {
  constexpr int64_t kFilters = 256, kPixels = 1024;
  const int64_t filters = conv.groups * conv.filters;
  const Boxes boxes(conv, kPixels);
  const double nanoseconds = StreamNanoseconds(boxes.size * filters * conv.y.start.bytes());
  WithComputeType(conv.y.start.dtype, [&]<class F>() {
    static constexpr F kZeros[kFilters] = {};
    ParallelFor(pool, boxes.count, nanoseconds, [&](int64_t index) {
      const Box box = boxes[index];
      const int64_t run = conv.EvenRun(box);
      box.ForEachRun(run, [&](int64_t, Pixel first) {
        for (int64_t f = 0; f < filters; f += kFilters) {
          Finish(kZeros, 0, run, Min(filters - f, kFilters), conv.OutputAt(first, f));
        }
      });
    });
  });
}

void Convolve(const Phases& phases, const Pool& pool, const Planner& planner) {
  const int path = ChoosePath(phases, planner);
  if (planner.dry_run) return;
  const bool share_a_band = (path == kDirect || path == kPlanar) && !phases.IsDilated();
  if (share_a_band) return RunPath(path, phases, pool);
  for (const Convolution& conv : phases) RunPath(path, {&conv}, pool);
}

}  // namespace products

void Run(const ops::Conv& op, const Pool& pool, const Planner& planner) {
  using ops::Conv;
  products::ForEachExample(
      op, op.batch.count, pool, planner, [&](int64_t example, const Pool& threads) {
        const auto offsets = op.batch.At(example);
        const auto at = [&](const void* data, int array) {
          return products::Address{data, op.dtype} + offsets[array];
        };
        auto conv =
            products::Describe(op, at(op.x, Conv::kX), at(op.w, Conv::kW), at(op.y, Conv::kY));
        conv.bias = at(op.bias, Conv::kBias);
        const auto [image, channel, d, h, w] = op.residual_strides;
        conv.residual = {at(op.residual, Conv::kResidual), image, channel, d, h, w};
        conv.activation = op.activation;
        if (conv.channels > 0) return products::Convolve({&conv}, threads, planner);
        if (!planner.dry_run) products::ConvolveNothing(conv, threads);
      });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
