#include "gpu/kernels/border.h"

#include "gpu/launch.h"
#include "gpu/runtime/device.h"

namespace jax_devops::gpu {
namespace {

struct Arrays {
  const void* features;
  const void* samples;
  const int32_t* argmax = nullptr;
};

void LaunchBorder(const Stream& stream, const char* name, const ops::BorderShape& op, Arrays arrays,
                  int pack_size = 1) {
  const int64_t points = op.pool_size + 1, side_width = op.channels / 4 / pack_size;
  const int64_t threads =
      op.batch.count * op.box_count * (arrays.argmax ? 1 : points) * 4 * side_width;
  if (threads == 0) return;
  Launch(stream, {"border", name + Suffix(op.dtype)},
         {CeilDiv(threads, kBorderThreads), kBorderThreads},
         BorderParams{.grid = {},
                      .features = const_cast<void*>(arrays.features),
                      .boxes = op.boxes,
                      .samples = const_cast<void*>(arrays.samples),
                      .argmax = const_cast<int32_t*>(arrays.argmax),
                      .threads = threads,
                      .height = op.height,
                      .width = op.width,
                      .pool_size = op.pool_size,
                      .side_width = WideDivisor(side_width),
                      .points = WideDivisor(points),
                      .box_count = WideDivisor(op.box_count),
                      .batch = Nest(op.batch)});
}

void ZeroFeatures(const Stream& stream, const ops::BorderShape& op, void* dfeatures) {
  Zero(stream, dfeatures,
       op.batch.count * op.height * op.width * op.channels * SizeOf(ComputeType(op.dtype)));
}

}  // namespace

void Run(const ops::BorderSample& op, const Stream& stream) {
  const int bytes = SizeOf(op.dtype);
  if (Alignment({op.features, op.out}, {op.channels / 4 * bytes}) == 16) {
    return LaunchBorder(stream, "border_sample_packs_", op, {op.features, op.out}, 16 / bytes);
  }
  LaunchBorder(stream, "border_sample_", op, {op.features, op.out});
}

void Run(const ops::BorderSampleGrad& op, const Stream& stream) {
  ZeroFeatures(stream, op, op.dfeatures);
  LaunchBorder(stream, "border_sample_grad_", op, {op.dfeatures, op.dout});
}

void Run(const ops::BorderAlign& op, const Stream& stream) {
  LaunchBorder(stream, "border_align_", op, {op.features, op.out, op.argmax});
}

void Run(const ops::BorderAlignGrad& op, const Stream& stream) {
  ZeroFeatures(stream, op, op.dfeatures);
  LaunchBorder(stream, "border_align_grad_", op, {op.dfeatures, op.dout, op.argmax});
}

}  // namespace jax_devops::gpu
