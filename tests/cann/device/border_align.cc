// mx_driving's BorderAlign kernel, with its faults.
#include <algorithm>
#include <cmath>

#include "device/memory.h"
#include "device/operator.h"

namespace npu {
namespace {

const float* FloatsAt(const Tensor& tensor, int64_t first, int64_t count) {
  return reinterpret_cast<float*>(Resolve(tensor.data, first * 4, count * 4));
}

// Replaces `sample` with the channels from `channel` on, at a point of one image.
void Interpolate(const Tensor& input, int64_t image, int64_t channel, const float (&point)[2],
                 std::vector<float>& sample) {
  const int64_t size[] = {input.shape[2], input.shape[1]};
  int64_t pixel[2][2];
  float weight[2][2];
  for (int axis : {0, 1}) {
    Demand(!std::isnan(point[axis]), "a coordinate is NaN", kVectorCoreException);
    if (point[axis] < -1 || point[axis] > size[axis]) {
      // The fault: this is not 0 if the last sample was not finite.
      for (float& value : sample) value *= 0;
      return;
    }
    // The fault: nothing raises a negative coordinate to 0.
    const int64_t whole = std::min(static_cast<int64_t>(point[axis]), size[axis] - 1);
    const bool last = whole == size[axis] - 1;
    pixel[axis][0] = whole;
    pixel[axis][1] = whole + !last;
    weight[axis][1] = last ? 0 : point[axis] - whole;
    weight[axis][0] = 1 - weight[axis][1];
  }
  std::fill(sample.begin(), sample.end(), -0.0f);
  for (int row : {0, 1}) {
    for (int column : {0, 1}) {
      const int64_t at = (image * size[1] + pixel[1][row]) * size[0] + pixel[0][column];
      const float* features = FloatsAt(input, at * input.shape[3] + channel, sample.size());
      for (size_t i = 0; i < sample.size(); ++i) {
        sample[i] += features[i] * (weight[1][row] * weight[0][column]);
      }
    }
  }
}

void Run(const Tensor& input, const Tensor& rois, int64_t pooled_size, const Tensor& out) {
  const int64_t count = Count(rois.shape) / 4, channels = input.shape[3];
  // The fault: boxes are read in whole blocks of eight, and in older releases up to 64 beyond.
  const float* boxes = FloatsAt(rois, 0, ((count + 7) / 8 * 8 + 64) * 4);
  TheMachine().border_samples += count * 4 * (pooled_size + 1);
  std::vector<float> sample(channels / 4), samples(Count(out.shape));
  for (int64_t box = 0; box < count; ++box) {
    // The fault: nothing checks that an image has H * W boxes.
    const int64_t image = box / (input.shape[1] * input.shape[2]);
    const float* corners = boxes + 4 * box;
    for (int side = 0; side < 4; ++side) {
      const int axis = side % 2, from = side < 2 ? 0 : 2;
      const float step = (corners[2 + axis] - corners[axis]) / pooled_size;
      float point[] = {corners[from], corners[from + 1]};
      for (int64_t i = 0; i <= pooled_size; ++i, point[axis] += side < 2 ? step : -step) {
        Interpolate(input, image, side * channels / 4, point, sample);
        std::copy(sample.begin(), sample.end(),
                  &samples[(box * (pooled_size + 1) + i) * channels + side * channels / 4]);
      }
    }
  }
  out.StoreFloats(samples);
}

}  // namespace

Work PlanBorderAlign(const Tensor* features, const Tensor* boxes, int64_t pooled_size,
                     const Tensor* result) {
  const Chip chip = TheMachine().chip;
  Expect(chip == Chip::kA2 || chip == Chip::kA3, kNoKernel, "no kernel for this chip");
  const Tensor input = Input(features, AnyOf(F32)), rois = Input(boxes, AnyOf(F32));
  Demand(input.rank() == 4 && rois.rank() == 3 && rois.shape[0] == input.shape[0] &&
             rois.shape[2] == 4 && input.shape[3] % 4 == 0,
         "BorderAlign takes [B, H, W, C] and [B, R, 4]");
  Demand(input.shape[0] <= 128 && input.shape[1] <= 256 && input.shape[2] <= 256 &&
             input.shape[3] <= 8192 && pooled_size >= 2 && pooled_size <= 20,
         "BorderAlign's documented limits are exceeded");
  const Tensor out =
      Output(result, F32, {input.shape[0], rois.shape[1], pooled_size + 1, input.shape[3]});
  for (const Tensor& each : {input, rois, out}) {
    Demand(each.IsContiguous() && each.offset == 0, "views are not modelled for custom operators");
  }
  return [=] { Run(input, rois, pooled_size, out); };
}

}  // namespace npu
