#include "gpu/kernels/pooling.h"

#include "gpu/launch.h"
#include "gpu/runtime/device.h"

namespace jax_devops::gpu {
namespace {

// With fewer threads than this for each compute unit, several share a window.
constexpr int kThreadsPerUnit = 1024;
// A part of a window with fewer taps does not repay its merging.
constexpr int kLeastTaps = 4;
// Threads that take whole rows of this many bytes would each read a cache line of their own.
constexpr int kLongRowBytes = 64;

struct PoolLaunch {
  Dtype dtype;
  bool packed;
  int bundle_size;
  PoolParams params;

  // `targets` is the side of each axis that `to` has.
  PoolLaunch(const ops::PoolShape& op, const void* from, void* to, const int32_t* argmax,
             bool count_padding, int64_t ops::WindowAxis::* targets)
      : dtype(op.dtype) {
    const ops::PoolPlanes p = AsPlanes(op);
    packed = Alignment({from, to, argmax}, {p.channels * SizeOf(dtype)}) == 16;
    bundle_size = packed ? 16 / SizeOf(dtype) : kPoolPlanes;
    const int64_t packs = packed ? p.channels / bundle_size : p.channels;
    const int64_t planes = packed ? p.planes : CeilDiv(p.planes, bundle_size);
    const auto axis = [&](const ops::WindowAxis& a) {
      return PoolParams::Axis{.input = a.input,
                              .output = a.output,
                              .kernel = static_cast<int32_t>(a.kernel),
                              .pad = static_cast<int32_t>(a.pad),
                              .stride = WideDivisor(a.stride),
                              .targets = WideDivisor(a.*targets),
                              .split_bits = 0};
    };
    params = {.grid = {},
              .from = from,
              .to = to,
              .argmax = const_cast<int32_t*>(argmax),
              .bundles = planes * p.d.*targets * p.h.*targets * p.w.*targets * packs,
              .planes = p.planes,
              .channels = p.channels,
              .packs = WideDivisor(packs),
              .d = axis(p.d),
              .h = axis(p.h),
              .w = axis(p.w),
              .first_split_bit = 0,
              .count_padding = count_padding};
  }

  // Returns how many threads share each window.
  int SplitWindows(const Device& device) {
    PoolParams& p = params;
    const int64_t taps = int64_t{p.d.kernel} * p.h.kernel * p.w.kernel;
    const int64_t row_bytes = Min<int64_t>(p.w.kernel, p.w.stride.value) * SizeOf(dtype);
    const bool along_rows = p.channels == 1 && row_bytes >= kLongRowBytes;
    const int64_t wanted = Max<int64_t>(CeilDiv(device.compute_units * kThreadsPerUnit, p.bundles),
                                        along_rows ? device.wave_size : 1);
    const int64_t most = Min<int64_t>(Min(wanted, taps / kLeastTaps), kPoolThreads);
    int parts = 1;
    for (PoolParams::Axis* axis : {&p.w, &p.h, &p.d}) {
      for (; 2 * parts <= most && 2 << axis->split_bits <= axis->kernel; parts *= 2) {
        ++axis->split_bits;
      }
    }
    // Neighbouring threads take what lies together: a pixel's packs, or else a row's taps.
    if (p.channels > 1) p.first_split_bit = __builtin_ctz(kPoolThreads / parts);
    return parts;
  }

  void Queue(const Stream& stream, const std::string& name, int parts) const {
    // Each partial result is two numbers of the compute type's size.
    const int partial_bytes = dtype == Dtype::kF64 ? 16 : 8;
    Launch(stream, {"pooling", name + (packed ? "_packed_" : "_") + Suffix(dtype)},
           {CeilDiv(params.bundles * parts, kPoolThreads), kPoolThreads,
            parts > 1 ? kPoolThreads * bundle_size * partial_bytes : 0},
           params);
  }
};

template <class Op>
void Forward(const Op& op, const Stream& stream, const char* name, int32_t* argmax,
             bool count_padding) {
  PoolLaunch launch(op, op.x, op.y, argmax, count_padding, &ops::WindowAxis::output);
  launch.Queue(stream, name, launch.SplitWindows(DeviceOf(stream)));
}

}  // namespace

void Run(const ops::MaxPool& op, const Stream& stream) {
  Forward(op, stream, "max_pool", nullptr, true);
}

void Run(const ops::MaxPoolArgmax& op, const Stream& stream) {
  Forward(op, stream, "max_pool", op.argmax, true);
}

void Run(const ops::AvgPool& op, const Stream& stream) {
  Forward(op, stream, "avg_pool", nullptr, op.count_padding);
}

void Run(const ops::MaxPoolGrad& op, const Stream& stream) {
  PoolLaunch(op, op.dy, op.dx, op.argmax, true, &ops::WindowAxis::input)
      .Queue(stream, "max_pool_grad", 1);
}

void Run(const ops::AvgPoolGrad& op, const Stream& stream) {
  PoolLaunch(op, op.dy, op.dx, nullptr, op.count_padding, &ops::WindowAxis::input)
      .Queue(stream, "avg_pool_grad", 1);
}

}  // namespace jax_devops::gpu
