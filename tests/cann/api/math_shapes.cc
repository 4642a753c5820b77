// libopapi_math.so: LinalgCross, Cat and Im2col.
#include <cstring>

#include "device/operator.h"

using namespace npu;

namespace {

using T = const Tensor*;
using Pair = const Sizes*;

// For vectors that lie one after another. Integers wrap.
Numbers CrossProducts(const Tensor& left, const Tensor& right) {
  const Numbers a = left.Load(), b = right.Load();
  const bool integers = IsAmong(left.type, kIntegers);
  const auto bits = [](Number value) { return static_cast<uint64_t>(static_cast<int64_t>(value)); };
  Numbers c(a.size());
  for (size_t i = 0; i < c.size(); ++i) {
    const size_t j = i - i % 3 + (i + 1) % 3, k = i - i % 3 + (i + 2) % 3;
    if (integers) {
      c[i] = bits(a[j]) * bits(b[k]) - bits(a[k]) * bits(b[j]);
    } else {
      c[i] = a[j] * b[k] - a[k] * b[j];
    }
  }
  return c;
}

void CrossComplex(const Tensor& a, const Tensor& b, const Tensor& y) {
  for (int part : {0, 1}) {
    Numbers values = CrossProducts(a.Part(0), b.Part(part));
    const Numbers others = CrossProducts(a.Part(1), b.Part(1 - part));
    for (size_t i = 0; i < values.size(); ++i) values[i] += part ? others[i] : -others[i];
    y.Part(part).Store(values);
  }
}

Work Cross(T self, T other, int64_t dim, T out) {
  const Tensor x = Input(self, kFloats | kCommonIntegers | kComplex),
               z = Input(other, AnyOf(x.type));
  const Tensor y = Output(out, x.type, Common(x.shape, z.shape));
  // The 950 looks at `self` as it is given, and counts the result's axes as if they were its own.
  // The others broadcast first.
  const bool as_given = TheMachine().chip == Chip::k950;
  const int axis = x.Axis(dim) + (as_given ? 0 : y.rank() - x.rank());
  ExpectOperand(y.shape[axis] == 3 && (!as_given || x.shape[axis] == 3),
                "the dimension does not have size 3");
  return [a = x.Expanded(y.shape).MovedLast(axis), b = z.Expanded(y.shape).MovedLast(axis),
          c = y.MovedLast(axis)] {
    IsAmong(c.type, kComplex) ? CrossComplex(a, b, c) : c.Store(CrossProducts(a, b));
  };
}

Work Cat(const TensorList* list, int64_t dim, T out) {
  Expect(list && !list->tensors.empty(), kNullOperand, "there are no tensors");
  DemandLive(list, "tensor list");
  const Types integers = TheMachine().chip == Chip::k950 ? kIntegers : kCommonIntegers;
  const Tensor first = Input(list->tensors[0], kFloats | integers | AnyOf(BOOL, C64));
  const int axis = first.Axis(dim);
  std::vector<Tensor> parts;
  Sizes shape = first.shape;
  int64_t total = 0;
  for (T each : list->tensors) {
    parts.push_back(Input(each, AnyOf(first.type)));
    ExpectOperand(each->rank() == first.rank(), "the ranks differ");
    total += shape[axis] = each->shape[axis];
    ExpectOperand(each->shape == shape, "the shapes differ off the dimension");
  }
  shape[axis] = total;
  return [parts, axis, y = Output(out, first.type, shape)] {
    Tensor place = y;
    for (const Tensor& part : parts) {
      place.shape = part.shape;
      place.StoreBytes(part.LoadBytes());
      place.offset += part.shape[axis] * place.strides[axis];
    }
  };
}

Work Im2col(T self, Pair kernel, Pair dilation, Pair padding, Pair stride, T out) {
  Expect(TheMachine().chip != Chip::k910, kNoKernel, "no kernel for this chip");
  const bool any_type = TheMachine().chip == Chip::k950;
  const Tensor x = Input(self, any_type ? kAllTypes & ~AnyOf(C128) : kShortFloats);
  ExpectOperand((x.rank() == 3 || x.rank() == 4) && x.shape.end()[-3] > 0, "not [N, C, H, W]");
  Sliding window{{x.shape.end() - 2, x.shape.end()},
                 Integers(kernel, 2),
                 Integers(dilation, 2),
                 Integers(padding, 2),
                 Integers(stride, 2)};
  window.Complete();
  Sizes shape(x.shape.begin(), x.shape.end() - 1);
  shape.end()[-2] *= window.taps();
  shape.back() = Count(window.output);
  const Tensor y = Output(out, x.type, shape);
  return [=] {
    const Bytes pixels = x.LoadBytes();
    const Sizes sources = window.Sources();
    const size_t width = Width(x.type), count = Count(shape), plane = Count(window.size);
    Bytes columns(count * width);
    for (size_t i = 0; i < count; ++i) {
      const int64_t source = sources[i % sources.size()];
      if (source < 0) continue;
      std::memcpy(&columns[i * width], &pixels[(i / sources.size() * plane + source) * width],
                  width);
    }
    y.StoreBytes(columns);
  };
}

}  // namespace

OPERATOR(LinalgCross, Cross(a, b, dim, y), T a, T b, int64_t dim, T y)
OPERATOR(Cat, Cat(list, dim, y), const TensorList* list, int64_t dim, T y)
OPERATOR(Im2col, Im2col(x, kernel, dilation, padding, stride, y), T x, Pair kernel, Pair dilation,
         Pair padding, Pair stride, T y)
