// libopapi_nn.so: the operators of the matrix unit. Both round their result to the operands' dtype.
#include <algorithm>

#include "device/cube.h"
#include "device/operator.h"

using namespace npu;

namespace {

using T = const Tensor*;
using Pair = const Sizes*;

Work Matmul(T self, T other, T out, int8_t math_type) {
  const Tensor a = Input(self, kShortFloats), b = Input(other, AnyOf(a.type));
  ExpectCube(a.type, math_type);
  Demand(a.rank() >= 2 && b.rank() >= 2, "vectors are not modelled");
  ExpectOperand(a.rank() <= 6 && b.rank() <= 6, "Matmul takes at most 6 dimensions");
  const int64_t m = a.shape.end()[-2], k = a.shape.back(), n = b.shape.back();
  ExpectOperand(b.shape.end()[-2] == k, "the reduced dimensions differ");
  const Sizes batch =
      Common({a.shape.begin(), a.shape.end() - 2}, {b.shape.begin(), b.shape.end() - 2});
  const auto with = [batch](int64_t rows, int64_t columns) {
    Sizes shape = batch;
    shape.insert(shape.end(), {rows, columns});
    return shape;
  };
  const Tensor y = Output(out, a.type, with(m, n));
  ExpectOperand(y.IsContiguous(), "Matmul's output must be contiguous");
  return [=] {
    const auto left = a.Expanded(with(m, k)).LoadFloats(),
               right = b.Expanded(with(k, n)).LoadFloats();
    std::vector<float> sums(Count(y.shape));
    for (int64_t i = 0; i < Count(batch); ++i) {
      MultiplyAdd(left.data() + i * m * k, right.data() + i * k * n, sums.data() + i * m * n, m, k,
                  n);
    }
    y.StoreFloats(sums);
  };
}

void Convolve(const Tensor& x, const Tensor& w, const std::vector<float>& bias,
              const Sliding& window, int64_t groups, const Tensor& y) {
  const auto pixels = x.LoadFloats(), weights = w.LoadFloats();
  const Sizes sources = window.Sources();
  const int64_t depth = w.shape[1], filters = w.shape[0] / groups, places = Count(window.output);
  const int64_t k = depth * window.taps(), plane = Count(window.size);
  std::vector<float> sums(Count(y.shape)), columns(k * places);
  for (int64_t slab = 0; slab < x.shape[0] * groups; ++slab) {
    float* column = columns.data();
    for (int64_t channel = slab * depth; channel < (slab + 1) * depth; ++channel) {
      for (int64_t source : sources) *column++ = source < 0 ? 0 : pixels[channel * plane + source];
    }
    MultiplyAdd(&weights[slab % groups * filters * k], columns.data(),
                &sums[slab * filters * places], filters, k, places);
  }
  for (size_t i = 0; !bias.empty() && i < sums.size(); ++i)
    sums[i] += bias[i / places % bias.size()];
  y.StoreFloats(sums);
}

Work Convolution(T input, T weight, T bias, Pair stride, Pair padding, Pair dilation,
                 bool transposed, int64_t groups, T out, int8_t math_type) {
  const Tensor x = Input(input, kShortFloats, NCHW), w = Input(weight, AnyOf(x.type), NCHW);
  ExpectCube(x.type, math_type);
  Demand(!transposed && x.rank() == 4 && w.rank() == 4, "only plain 2-D convolution is modelled");
  ExpectOperand(groups >= 1 && groups <= 65535 && w.shape[0] % groups == 0 && w.shape[1] > 0 &&
                    w.shape[1] * groups == x.shape[1],
                "the groups do not fit the channels");
  Sliding window{{x.shape[2], x.shape[3]},
                 {w.shape[2], w.shape[3]},
                 Integers(dilation, 2),
                 Integers(padding, 2),
                 Integers(stride, 2)};
  window.Complete();
  ExpectOperand(std::max(window.padding[0], window.padding[1]) <= 255, "the padding exceeds 255");
  ExpectOperand(TheMachine().chip != Chip::k950 || std::max(w.shape[2], w.shape[3]) <= 511,
                "a side of the kernel exceeds 511");
  const Tensor b = bias ? Input(bias, AnyOf(x.type)) : Tensor{{0}, {1}, 0, F32, ND, nullptr};
  ExpectOperand(!bias || b.shape == Sizes{w.shape[0]}, "the bias does not match the filters");
  const Tensor y =
      Output(out, x.type, {x.shape[0], w.shape[0], window.output[0], window.output[1]}, NCHW);
  return [=] { Convolve(x, w, b.LoadFloats(), window, groups, y); };
}

}  // namespace

OPERATOR(Matmul, Matmul(a, b, y, math_type), T a, T b, T y, int8_t math_type)
OPERATOR(Convolution,
         Convolution(x, w, bias, stride, padding, dilation, transposed, groups, y, math_type), T x,
         T w, T bias, Pair stride, Pair padding, Pair dilation, bool transposed,
         Pair /*output_padding*/, int64_t groups, T y, int8_t math_type)
