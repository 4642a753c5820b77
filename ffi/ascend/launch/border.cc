// border_sample and border_align, on mx_driving's BorderAlign.
//
// That operator needs exactly H * W boxes for each image, extrapolates or reads out of bounds at
// negative coordinates, makes its zeros by multiplying whatever came before, and walks a side by
// repeated addition, which can step off the image. Only a side's first sample is taken exactly
// where it is asked for. So the host works out every point, clamps it into the image and makes it
// the corner of a box of its own; first samples are kept, and those of outside points replaced by
// 0.
#include <algorithm>
#include <limits>
#include <numeric>

#include "ascend/launch.h"
#include "ascend/launch/steps.h"
#include "core/error.h"

namespace jax_devops::ascend {
namespace {

// The operator's documented limits.
constexpr int64_t kMaxImages = 128, kMaxSide = 256, kMaxChannels = 8192, kMinPoolSize = 2;
// It reads boxes eight at a time.
constexpr int64_t kSpareBoxes = 7;
// An image is repeated so that one launch takes many boxes, up to this many elements (16 MiB).
constexpr int64_t kMaxRepeated = int64_t{1} << 22;

// Each step along a box becomes two boxes: (top point, bottom point) and (left point, right point).
struct Points {
  std::vector<float> corners;   // [steps, 2, 4]
  std::vector<uint8_t> inside;  // [steps, side]
};

Points Locate(const ops::BorderShape& op, const float* boxes) {
  const int64_t per_box = op.pool_size + 1, steps = op.box_count * per_box;
  Points points{std::vector<float>(Product({steps, 8})), std::vector<uint8_t>(steps * 4)};
  for (int64_t step = 0; step < steps; ++step) {
    for (int side = 0; side < 4; ++side) {
      const auto [x, y] = ops::LocatePoint(boxes + step / per_box * 4, side, step % per_box,
                                           op.pool_size, op.height, op.width);
      float* corner = &points.corners[step * 8 + (side & 1) * 4 + (side & 2)];
      corner[0] = static_cast<float>(x.low) + x.weight;
      corner[1] = static_cast<float>(y.low) + y.weight;
      points.inside[step * 4 + side] = x.inside && y.inside;
    }
  }
  return points;
}

// The first sample of each side of each box, as [boxes, C], from an image [H, W, C].
Array FirstSamples(Queue& queue, const Array& image, const std::vector<float>& corners) {
  const int64_t pixels = image.dim(0) * image.dim(1), channels = image.dim(2);
  const int64_t count = std::ssize(corners) / 4;
  const int64_t copies = std::clamp<int64_t>(
      std::min((count + pixels - 1) / pixels, kMaxRepeated / (pixels * channels)), 1, kMaxImages);
  const int64_t per_launch = copies * pixels;
  const Array images = queue.Empty(Dtype::kF32, Joined({copies}, image.dims));
  Store(queue, images, image);
  const Array all = queue.Empty(Dtype::kF32, {copies, pixels, kMinPoolSize + 1, channels});
  const Array kept = queue.Empty(Dtype::kF32, {count, channels});
  for (int64_t first = 0; first < count; first += per_launch) {
    const int64_t taken = std::min(per_launch, count - first);
    std::vector<float> padded((per_launch + kSpareBoxes) * 4);
    std::copy_n(&corners[first * 4], taken * 4, padded.begin());
    const Array boxes = queue.Upload(Dtype::kF32, {std::ssize(padded)}, padded.data());
    queue.Call(acl::kBorderAlign, images, boxes.Reshape({copies, pixels, 4}), kMinPoolSize, all);
    Store(queue, kept.Slice(0, first, taken), all.View({taken, channels}, {all.strides[1], 1}));
  }
  return kept;
}

// One example's samples in float32, as [R, pool_size + 1, C].
Array Sample(Queue& queue, const ops::BorderShape& op, const Array& image, int64_t box_offset) {
  Require(op.dtype != Dtype::kF64, "mx_driving's BorderAlign has no float64 kernel");
  Require(op.height <= kMaxSide && op.width <= kMaxSide && op.channels <= kMaxChannels,
          "mx_driving's BorderAlign takes at most ", kMaxSide, " x ", kMaxSide, " pixels and ",
          kMaxChannels, " channels");
  const Points points = Locate(op, static_cast<const float*>(op.boxes) + box_offset);
  const int64_t steps = op.box_count * (op.pool_size + 1), block = op.channels / 4;
  // Side 2 * i + j is channel block 2 * i + j of the step's box j.
  const Array sides =
      FirstSamples(queue, image, points.corners)
          .View({steps, 2, 2, block}, {2 * op.channels, 2 * block, op.channels + block, 1});
  const Array inside = queue.Upload(Dtype::kBool, {steps, 2, 2, 1}, points.inside.data());
  return Where(queue, inside, sides, Number(queue, Dtype::kF32, 0))
      .Reshape({op.box_count, op.pool_size + 1, op.channels});
}

struct Maximum {
  Array value, index;
};

// Along axis 1, at the first NaN or else the first maximum. CANN's own argmax promises neither.
Maximum FirstMaximum(Queue& queue, const Array& samples) {
  std::vector<int32_t> numbers(samples.dim(1));
  std::iota(numbers.begin(), numbers.end(), 0);
  const Array steps = queue.Upload(Dtype::kI32, {samples.dim(1), 1}, numbers.data());
  const Array last = Bits(queue, Dtype::kI32, numbers.back());
  const Array nan = Differs(queue, samples, samples), any_nan = Reduce(queue, acl::kAny, nan, 1);
  const Array max = Reduce(queue, acl::kAmax, samples, 1);
  const Array at_nan = Where(queue, nan, steps, last);
  const Array at_max = Where(queue, Differs(queue, samples, max), last, steps);
  const Array index = Reduce(queue, acl::kAmin, Where(queue, any_nan, at_nan, at_max), 1);
  const Array not_a_number = Number(queue, Dtype::kF32, std::numeric_limits<double>::quiet_NaN());
  return {Where(queue, any_nan, not_a_number, max), index};
}

}  // namespace

void Launch(const ops::BorderSample& op, Queue& queue) {
  for (int64_t example = 0; example < op.batch.count; ++example) {
    const auto at = op.batch.At(example);
    const Array image =
        Array::Dense(op.features, op.dtype, {op.height, op.width, op.channels}, at[op.kFeatures]);
    const Array samples = Sample(queue, op, image, at[op.kBoxes]);
    Store(queue, Array::Dense(op.out, op.dtype, samples.dims, at[op.kOut]), samples);
  }
}

void Launch(const ops::BorderAlign& op, Queue& queue) {
  const int64_t block = op.channels / 4;
  for (int64_t example = 0; example < op.batch.count; ++example) {
    const auto at = op.batch.At(example);
    const Array image =
        Array::Dense(op.features, op.dtype, {op.channels, op.height, op.width}, at[op.kFeatures]);
    const Maximum max =
        FirstMaximum(queue, Sample(queue, op, image.Permute({1, 2, 0}), at[op.kBoxes]));
    const auto store = [&](void* data, Dtype dtype, const Array& by_box) {
      Store(queue, Array::Dense(data, dtype, {block, op.box_count, 4}, at[op.kOut]),
            by_box.Reshape({op.box_count, 4, block}).Permute({2, 0, 1}));
    };
    store(op.out, op.dtype, max.value);
    store(op.argmax, Dtype::kI32, max.index);
  }
}

}  // namespace jax_devops::ascend
