// libopapi_nn.so: IndexSelect.
#include "device/operator.h"

using namespace npu;

namespace {

using T = const Tensor*;

Work IndexSelect(T self, int64_t dim, T index, T out) {
  const Tensor x = Input(self, kFloats | kCommonIntegers | kComplex | AnyOf(BOOL));
  const Tensor chosen = Input(index, AnyOf(I32, I64));
  ExpectOperand(chosen.rank() <= 1, "the index has more than one dimension");
  const int axis = x.Axis(dim);
  Sizes shape = x.shape;
  shape[axis] = Count(chosen.shape);
  return [=, y = Output(out, x.type, shape)] {
    Tensor from = x, to = y;
    from.shape[axis] = to.shape[axis] = 1;
    for (Number position : chosen.Load()) {
      Demand(position >= 0 && position < x.shape[axis], "an index is out of range");
      from.offset = x.offset + static_cast<int64_t>(position) * x.strides[axis];
      to.StoreBytes(from.LoadBytes());
      to.offset += y.strides[axis];
    }
  };
}

}  // namespace

OPERATOR(IndexSelect, IndexSelect(x, dim, index, y), T x, int64_t dim, T index, T y)
