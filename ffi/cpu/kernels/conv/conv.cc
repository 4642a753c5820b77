// Chooses a path for each convolution, from its shapes and strides alone.
#include "ops/conv.h"
#include "cpu/kernels/conv/convolution.h"
#include "cpu/kernels/gemm/product.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace products {
namespace {

bool IsPointwise(const ops::WindowAxis& axis) {
  return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
}

// One product over all pixels if their channels are contiguous, else one for each image.
void ConvolvePointwise(const Convolution& conv, const Pool& pool) {
  Matrix x = conv.x.Pixels(0, 0, 0, 0);
  const Matrix w = conv.w.Tap(0, 0, 0, 0, 0);
  Output y = conv.OutputAt(0, 0, 0, 0);
  const int64_t image = conv.window.h.output * conv.window.w.output;
  if (image == 1) {
    x.row = conv.x.image;
    y.out.row = y.addend.row = conv.y.image;
  }
  if (conv.y.channel == 1 && conv.x.image == image * x.row && conv.y.image == image * y.out.row) {
    return RunProducts({x, w, y, conv.pixels(), conv.filters, conv.channels}, {}, pool, {});
  }
  const Batch<4> images{
      1, conv.images, {conv.images}, {{0}, {conv.x.image}, {conv.y.image}, {conv.y.image}}};
  RunProducts({w.Transposed(), x.Transposed(), y.Transposed(), conv.filters, image, conv.channels},
              images, pool, {});
}

bool SuitsPointwise(const Convolution& conv) {
  const ops::WindowAxis &h = conv.window.h, &w = conv.window.w;
  return conv.groups == 1 && IsPointwise(h) && IsPointwise(w) &&
         conv.y.row == w.output * conv.y.column && (conv.y.channel == 1 || conv.y.column == 1) &&
         (conv.w.filter == 1 || conv.w.channel == 1);
}

// With no channels or no input, only the epilogue is left.
template <class F>
void ConvolveNothing(const Convolution& conv) {
  constexpr int64_t kFilters = 256;
  static constexpr F kZeros[kFilters] = {};
  const int64_t filters = conv.groups * conv.filters;
  for (int64_t n = 0; n < conv.images; ++n) {
    for (int64_t f = 0; f < filters; f += kFilters) {
      for (int64_t i = 0; i < conv.window.h.output; ++i) {
        Finish(kZeros, 0, conv.window.w.output, Min(filters - f, kFilters),
               conv.OutputAt(n, f, i, 0));
      }
    }
  }
}

// Filters that fill no vector, or not two while rows are long beside their padding.
bool SuitsPlanar(const Convolution& conv) {
  return conv.filters < conv.lanes() * (conv.window.w.output >= 16 ? 2 : 1);
}

enum PathIndex { kPointwise, kDepthwise, kPlanar, kWinograd, kDirect };

PathIndex PreferredPath(const Convolution& conv) {
  if (SuitsPointwise(conv)) return kPointwise;
  if (SuitsDepthwise(conv)) return kDepthwise;
  if (SuitsPlanar(conv)) return kPlanar;
  return SuitsWinograd(conv) ? kWinograd : kDirect;
}

}  // namespace

Convolution Describe(const ops::ConvShape& shape, Address x, Address w, Address y) {
  const auto images = [&](Address start, int64_t channels, int64_t rows, int64_t columns) {
    const int64_t size = channels * rows * columns;
    return shape.channels_last ? Images{start, size, 1, columns * channels, channels}
                               : Images{start, size, rows * columns, columns, 1};
  };
  const ops::Window& window = shape.window;
  const int64_t channels = shape.channels / shape.groups, filters = shape.filters / shape.groups;
  const int64_t taps = window.h.kernel * window.w.kernel, tap = channels * shape.filters;
  return {shape.images,
          shape.groups,
          channels,
          filters,
          window,
          images(x, shape.channels, window.h.input, window.w.input),
          shape.channels_last
              ? Weights{w, filters, 1, shape.filters, window.w.kernel * tap, tap}
              : Weights{w, filters * channels * taps, channels * taps, taps, window.w.kernel, 1},
          images(y, shape.filters, window.h.output, window.w.output),
          shape.highest_precision};
}

void Convolve(const Convolution& conv, const Pool& pool, const Planner& planner) {
  if (conv.channels == 0) {
    if (planner.dry_run) return;
    return WithComputeType(conv.y.start.dtype, [&]<class F>() { ConvolveNothing<F>(conv); });
  }
  const Plan plan = planner.Choose({{"pointwise", SuitsPointwise(conv)},
                                    {"depthwise", SuitsDepthwise(conv)},
                                    {"planar", true},
                                    {"winograd", CanUseWinograd(conv)},
                                    {"direct", true}},
                                   {PreferredPath(conv)});
  if (planner.dry_run) return;
  if (plan.path == kPointwise) return ConvolvePointwise(conv, pool);
  if (plan.path == kDepthwise) return ConvolveDepthwise(conv, pool);
  if (plan.path == kPlanar) return ConvolvePlanar(conv, pool);
  if (plan.path == kWinograd && ConvolveWinograd(conv, pool)) return;
  ConvolveDirect(conv, pool);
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
        conv.residual = at(op.residual, Conv::kResidual);
        conv.activation = op.activation;
        products::Convolve(conv, threads, planner);
      });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
