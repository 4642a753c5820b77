#include "gpu/kernels/im2col.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "gpu/launch.h"
#include "gpu/runtime/device.h"

namespace jax_devops::gpu {
namespace {

// About what a compute unit holds. With fewer threads than that, im2col shares out the taps too.
constexpr int kThreadsPerUnit = 2048;
// Longer runs save nothing more, and a kernel counts them in 32 bits.
constexpr int kMostTaps = 64;
// With fewer positions, a wave's stores would be scattered over many planes.
constexpr int kLeastApart = 16 * kApartPositions;

// Whether all places in a padded plane, and the steps just past it, fit 31 bits.
bool IsSmall(const ops::Window& window) {
  const auto extent = [](const ops::WindowAxis& axis) {
    return double(axis.input) + axis.pad + double(axis.output) * axis.stride +
           double(axis.kernel) * axis.dilation;
  };
  return Max(extent(window.h), extent(window.w)) < INT32_MAX &&
         double(window.h.input) * window.w.input < INT32_MAX;
}

// How many output positions a thread stores at once.
int PackSize(const ops::Im2col& op) {
  const int bytes = SizeOf(op.dtype);
  const int fitting =
      Alignment({op.columns}, {op.window.h.output * op.window.w.output * bytes}) / bytes;
  if (!IsSmall(op.window)) return 1;
  // With a stride, wider packs would spread each of a wave's loads over too many cache lines.
  if (op.window.w.stride > 1 && fitting > 4) return 4;
  return fitting * bytes == 16 ? fitting : fitting >= 4 ? 4 : 1;
}

// By Euclid's algorithm; the two are coprime.
int64_t InverseModulo(int64_t value, int64_t modulus) {
  int64_t inverse = 0, next = 1;
  for (int64_t a = modulus, b = value % modulus; b != 0; a = std::exchange(b, a % b)) {
    inverse = std::exchange(next, inverse - a / b * next);
  }
  return (inverse + modulus) % modulus;
}

Col2imParams::Axis Prepare(const ops::WindowAxis& axis) {
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  const int64_t tap_step = axis.stride / common, output_step = axis.dilation / common;
  return {axis,
          tap_step,
          output_step,
          InverseModulo(output_step, tap_step),
          WideDivisor(common),
          WideDivisor(tap_step)};
}

}  // namespace

void Run(const ops::Im2col& op, const Stream& stream) {
  const auto &h = op.window.h, &w = op.window.w;
  const int pack_size = PackSize(op);
  const int bytes = SizeOf(op.dtype);
  const int64_t positions = h.output * w.output;
  const bool apart = pack_size == 1 && (bytes == 2 || bytes == 4) && IsSmall(op.window) &&
                     positions >= kLeastApart && positions < INT32_MAX;
  const int64_t packs = CeilDiv(positions, apart ? kApartPositions : pack_size),
                all_packs = op.images * op.channels * packs;
  const int64_t kernel_size = h.kernel * w.kernel;
  const int64_t wanted_runs = CeilDiv(DeviceOf(stream).compute_units * kThreadsPerUnit, all_packs);
  const int64_t taps = Min<int64_t>(CeilDiv(kernel_size, wanted_runs), kMostTaps),
                runs = CeilDiv(kernel_size, taps);
  std::string name = "im2col_" + std::to_string(bytes) + (apart ? "_apart" : "");
  if (pack_size > 1) name.append("x").append(std::to_string(pack_size));
  Launch(stream, {"im2col", name}, {CeilDiv(all_packs * runs, kColumnsThreads), kColumnsThreads},
         Im2colParams{.grid = {},
                      .x = op.x,
                      .columns = op.columns,
                      .window = op.window,
                      .threads = all_packs * runs,
                      .taps = taps,
                      .rows_apart = packs / w.output,
                      .columns_apart = packs % w.output,
                      .packs = WideDivisor(packs),
                      .tap_runs = WideDivisor(runs),
                      .output_width = WideDivisor(w.output),
                      .kernel_width = WideDivisor(w.kernel)});
}

void Run(const ops::Col2im& op, const Stream& stream) {
  const auto &h = op.window.h, &w = op.window.w;
  const int64_t planes = op.images * op.channels,
                threads = CeilDiv(planes, kCol2imPlanes) * h.input * w.input;
  Launch(stream, {"im2col", "col2im_" + Suffix(op.dtype)},
         {CeilDiv(threads, kColumnsThreads), kColumnsThreads},
         Col2imParams{{},
                      op.columns,
                      op.x,
                      threads,
                      planes,
                      Prepare(h),
                      Prepare(w),
                      WideDivisor(h.input),
                      WideDivisor(w.input)});
}

}  // namespace jax_devops::gpu
