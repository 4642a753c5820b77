// libopapi_cv.so.
#include "device/operator.h"

using namespace npu;

namespace {

using T = const Tensor*;
using Pair = const Sizes*;

Work Col2im(T self, Pair size, Pair kernel, Pair dilation, Pair padding, Pair stride, T out) {
  Expect(TheMachine().chip != Chip::k910, kNoKernel, "no kernel for this chip");
  const Tensor x = Input(self, kShortFloats);
  Sliding window{Integers(size, 2), Integers(kernel, 2), Integers(dilation, 2),
                 Integers(padding, 2), Integers(stride, 2)};
  window.Complete();
  ExpectOperand((x.rank() == 2 || x.rank() == 3) && x.shape.back() == Count(window.output) &&
                    x.shape.end()[-2] % window.taps() == 0,
                "the columns do not fit the window");
  Sizes shape = x.shape;
  shape.end()[-2] /= window.taps();
  shape.back() = window.size[0];
  shape.push_back(window.size[1]);
  const Tensor y = Output(out, x.type, shape);
  return [=] {
    const std::vector<float> columns = x.LoadFloats();
    const Sizes sources = window.Sources();
    std::vector<float> pixels(Count(shape));
    for (size_t i = 0; i < columns.size(); ++i) {
      const int64_t source = sources[i % sources.size()];
      if (source >= 0) pixels[i / sources.size() * Count(window.size) + source] += columns[i];
    }
    y.StoreFloats(pixels);
  };
}

}  // namespace

OPERATOR(Im2colBackward, Col2im(x, size, kernel, dilation, padding, stride, y), T x, Pair size,
         Pair kernel, Pair dilation, Pair padding, Pair stride, T y)
