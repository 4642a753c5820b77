// libopapi_nn.so: the 3-D pools, for inputs of five dimensions.
#include <cmath>

#include "device/operator.h"

using namespace npu;

namespace {

using T = const Tensor*;
using Triple = const Sizes*;

struct Pooled {
  Tensor x, y;
  Sliding window;

  // Calls visit(output, pixels, indices) with the pixels of each window, and where in their plane
  // they lie.
  template <class Visit>
  void ForEachWindow(Visit visit) const {
    const std::vector<float> values = x.LoadFloats();
    const Sizes sources = window.Sources();
    const int64_t places = Count(window.output), plane = Count(window.size);
    std::vector<float> pixels;
    Sizes indices;
    for (int64_t output = 0, count = Count(y.shape); output < count; ++output) {
      pixels.clear();
      indices.clear();
      for (size_t i = output % places; i < sources.size(); i += places) {
        if (sources[i] < 0) continue;
        pixels.push_back(values[output / places * plane + sources[i]]);
        indices.push_back(sources[i]);
      }
      visit(output, pixels, indices);
    }
  }
};

Pooled CheckPool(T self, Triple kernel, Triple stride, Triple padding, bool ceil_mode, T out) {
  ExpectOperand(TheMachine().chip != Chip::k910, "not supported on this platform");
  const Tensor x = Input(self, kShortFloats);
  Demand(x.rank() == 5 && !ceil_mode, "only five dimensions and rounding down are modelled");
  Sliding window{{x.shape.begin() + 2, x.shape.end()},
                 Integers(kernel, 3),
                 {1, 1, 1},
                 Integers(padding, 3),
                 Integers(stride, 3)};
  window.Complete();
  for (int axis : {0, 1, 2}) {
    ExpectOperand(window.padding[axis] <= window.kernel[axis] / 2,
                  "the padding exceeds half of the kernel");
  }
  return {x, Output(out, x.type, Images(x.shape[0], x.shape[1], window.output)), window};
}

Work MaxPool(const Pooled& pool, Triple dilation, T indices) {
  Demand(Integers(dilation, 3) == Sizes{1, 1, 1}, "only the 950 dilates, which is not modelled");
  const bool is_950 = TheMachine().chip == Chip::k950;
  ExpectOperand(is_950 || Count(pool.window.size) <= INT32_MAX, "a plane exceeds int32");
  const Tensor argmax = Output(indices, I32, pool.y.shape);
  return [=] {
    constexpr float kUnspecified = 85;
    std::vector<float> maxima(Count(pool.y.shape));
    Numbers places(maxima.size());
    pool.ForEachWindow([&](int64_t output, const std::vector<float>& pixels, const Sizes& at) {
      size_t best = 0;
      bool promised = true;
      for (size_t i = 0; i < pixels.size(); ++i) {
        if (pixels[i] > pixels[best] || std::isnan(pixels[i])) best = i;
        // The pages of the 2-D operators, which run this kernel, rule out NaN and -Inf.
        promised &= is_950 || pixels[i] > -INFINITY;
      }
      maxima[output] = promised ? pixels[best] : kUnspecified;
      places[output] = at[best];
    });
    pool.y.StoreFloats(maxima);
    argmax.Store(places);
  };
}

Work AvgPool(const Pooled& pool, bool count_padding, int64_t divisor) {
  for (int axis : {0, 1, 2}) {
    ExpectOperand(pool.window.kernel[axis] <= pool.window.size[axis],
                  "the kernel exceeds the input");
  }
  return [=] {
    std::vector<float> means(Count(pool.y.shape));
    pool.ForEachWindow([&](int64_t output, const std::vector<float>& pixels, const Sizes&) {
      const int64_t count = count_padding ? pool.window.taps() : std::ssize(pixels);
      means[output] = TreeSum(pixels) * (1.0f / (divisor ? divisor : count));
    });
    pool.y.StoreFloats(means);
  };
}

}  // namespace

OPERATOR(MaxPool3dWithArgmax,
         MaxPool(CheckPool(x, kernel, stride, padding, ceil_mode, y), dilation, indices), T x,
         Triple kernel, Triple stride, Triple padding, Triple dilation, bool ceil_mode, T y,
         T indices)
OPERATOR(AvgPool3d,
         AvgPool(CheckPool(x, kernel, stride, padding, ceil_mode, y), count_padding, divisor), T x,
         Triple kernel, Triple stride, Triple padding, bool ceil_mode, bool count_padding,
         int64_t divisor, T y)
