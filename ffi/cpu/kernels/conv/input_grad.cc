// The gradient in x is a convolution of dy with the weights flipped, and with channels and filters
// swapped. With a stride, each phase of dx (every stride-th element, from some start) meets only
// some taps, and is a convolution of stride 1 with those: no zero is ever multiplied.
#include "cpu/kernels/conv/convolution.h"
#include "ops/conv.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace products {
namespace {

struct Phase {
  ops::WindowAxis axis;  // Its kernel is 0 if no tap reaches the phase.
  int64_t last_tap, tap_step;
};

// Element start + j * stride of x meets tap t in output j + (start + pad - t * dilation) / stride,
// where that divides.
Phase PhaseOf(const ops::WindowAxis& axis, int64_t start) {
  const int64_t common = Gcd(axis.stride, axis.dilation), tap_step = axis.stride / common;
  const int64_t count = CeilDiv(axis.input - start, axis.stride);
  for (int64_t tap = axis.kernel - 1; tap >= Max(axis.kernel - tap_step, 0); --tap) {
    const int64_t behind = tap * axis.dilation - start - axis.pad;
    if (behind % axis.stride != 0) continue;
    return {
        {axis.output, count, tap / tap_step + 1, 1, axis.dilation / common, behind / axis.stride},
        tap,
        tap_step};
  }
  return {{axis.output, count, 0, 1, 1, 0}, 0, 0};
}

// x of `forward` is the result, and its y the operand.
void InputGrad(const Convolution& forward, const Pool& pool, const Planner& planner) {
  const ops::WindowAxis &h = forward.window.h, &w = forward.window.w;
  const Images& dx = forward.x;
  const Weights& weights = forward.w;
  const int64_t rows = Min(h.stride, h.input), columns = Min(w.stride, w.input);
  const auto reaches_all = [](const ops::WindowAxis& axis, int64_t phases) {
    for (int64_t start = 0; start < phases; ++start) {
      if (PhaseOf(axis, start).axis.kernel == 0) return false;
    }
    return true;
  };
  if (!planner.dry_run && !(reaches_all(h, rows) && reaches_all(w, columns))) {
    const int64_t bytes = forward.images * dx.image * dx.start.bytes();
    ParallelRanges(pool, bytes, StreamNanoseconds(1), [&](int64_t begin, int64_t end) {
      __builtin_memset(dx.start.as<char>() + begin, 0, end - begin);
    });
  }
  for (int64_t i = 0; i < rows; ++i) {
    const Phase down = PhaseOf(h, i);
    for (int64_t j = 0; j < columns && down.axis.kernel > 0; ++j) {
      const Phase across = PhaseOf(w, j);
      if (across.axis.kernel == 0) continue;
      Convolve({forward.images,
                forward.groups,
                forward.filters,
                forward.channels,
                {down.axis, across.axis},
                forward.y,
                {weights.Tap(0, 0, 0, down.last_tap, across.last_tap).start, weights.group,
                 weights.channel, weights.filter, -down.tap_step * weights.row,
                 -across.tap_step * weights.column},
                {dx.start + dx.Offset(0, 0, i, j), dx.image, dx.channel, rows * dx.row,
                 columns * dx.column},
                forward.highest_precision},
               pool, planner);
    }
  }
}

}  // namespace
}  // namespace products

void Run(const ops::ConvInputGrad& op, const Pool& pool, const Planner& planner) {
  using ops::ConvInputGrad;
  products::ForEachExample(
      op, op.batch.count, pool, planner, [&](int64_t example, const Pool& threads) {
        const auto offsets = op.batch.At(example);
        const auto at = [&](const void* data, int array) {
          return products::Address{data, op.dtype} + offsets[array];
        };
        products::InputGrad(
            products::Describe(op, at(op.dx, ConvInputGrad::kDx), at(op.w, ConvInputGrad::kW),
                               at(op.dy, ConvInputGrad::kDy)),
            threads, planner);
      });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
