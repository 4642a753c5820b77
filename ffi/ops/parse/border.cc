#include "ops/parse.h"
#include "ops/parse/batch_axes.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

// Checks features, boxes and samples against each other. `result` is the one that is written.
void ParseShape(Call& call, const Buffer& features, const Buffer& boxes, const Buffer& samples,
                const Buffer& result, bool align, BorderShape& op) {
  const bool forward = &result == &samples;
  const Buffer& operand = forward ? features : samples;
  RequireFloat(operand);
  RequireDtype(result, forward ? operand.dtype : ComputeType(operand.dtype));
  RequireDtype(boxes, ComputeType(operand.dtype));
  RequireLast(boxes, {4});
  const int64_t height = features.dim(align ? -2 : -3), width = features.dim(align ? -1 : -2);
  const int64_t channels = features.dim(align ? -3 : -1), box_count = boxes.dim(-2);
  const int64_t pool_size = call.Int("pool_size");
  Require(height >= 1 && width >= 1 && channels % 4 == 0, features.name,
          " must have pixels, and channels in multiples of 4, got shape ", features.shape);
  Require(pool_size >= 1 && pool_size < INT32_MAX, "pool_size must lie in [1, 2^31 - 1), got ",
          pool_size);
  if (align) {
    RequireLast(samples, {channels / 4, box_count, 4});
  } else {
    RequireLast(samples, {box_count, pool_size + 1, channels});
  }
  op = {operand.dtype,
        boxes.data,
        MakeBatch<3>({Leading(features, 3), Leading(boxes, 2), Leading(samples, 3)},
                     Leading(result, 3)),
        height,
        width,
        channels,
        box_count,
        pool_size};
}

void RequireArgmax(const Buffer& argmax, const Buffer& samples) {
  RequireDtype(argmax, Dtype::kI32);
  RequireShape(argmax, samples.shape);
}

}  // namespace

void Parse(Call& call, BorderSample& op) {
  const Buffer features = call.Operand("features", 3), boxes = call.Operand("boxes", 2);
  const Buffer out = call.Result("out", 3);
  ParseShape(call, features, boxes, out, out, /*align=*/false, op);
  op.features = features.data;
  op.out = out.data;
}

void Parse(Call& call, BorderSampleGrad& op) {
  const Buffer dout = call.Operand("dout", 3), boxes = call.Operand("boxes", 2);
  const Buffer dfeatures = call.Result("dfeatures", 3);
  ParseShape(call, dfeatures, boxes, dout, dfeatures, /*align=*/false, op);
  op.dout = dout.data;
  op.dfeatures = dfeatures.data;
}

void Parse(Call& call, BorderAlign& op) {
  const Buffer features = call.Operand("features", 3), boxes = call.Operand("boxes", 2);
  const Buffer out = call.Result("out", 3), argmax = call.Result("argmax");
  ParseShape(call, features, boxes, out, out, /*align=*/true, op);
  RequireArgmax(argmax, out);
  op.features = features.data;
  op.out = out.data;
  op.argmax = static_cast<int32_t*>(argmax.data);
}

void Parse(Call& call, BorderAlignGrad& op) {
  const Buffer dout = call.Operand("dout", 3), argmax = call.Operand("argmax");
  const Buffer boxes = call.Operand("boxes", 2), dfeatures = call.Result("dfeatures", 3);
  ParseShape(call, dfeatures, boxes, dout, dfeatures, /*align=*/true, op);
  RequireArgmax(argmax, dout);
  op.dout = dout.data;
  op.argmax = static_cast<const int32_t*>(argmax.data);
  op.dfeatures = dfeatures.data;
}

}  // namespace jax_devops::ops
