#include "ascend/launch.h"
#include "ascend/launch/chunks.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {

// How CANN counts the axis, and whether it broadcasts along it, depends on the chip. With three
// arrays of one shape, every chip agrees.
void Launch(const ops::Cross& op, Queue& queue) {
  ForEachChunk(op.batch, acl::kMaxRank - 1, [&](const Chunk<3>& chunk) {
    const auto view = [&](int array, const void* data) {
      return chunk.Of(array, data, op.dtype, {3}, {op.component_stride[array]});
    };
    Array a = view(op.kA, op.a), b = view(op.kB, op.b), out = view(op.kOut, op.out);
    // Back to the order in memory, which saves CANN three transposes.
    int axis = static_cast<int>(out.dims.size()) - 1;
    for (; axis > 0 && out.strides[axis - 1] < out.strides[axis]; --axis) {
      for (Array* array : {&a, &b, &out}) *array = array->SwapAxes(axis - 1, axis);
    }
    a = Widen(queue, a).BroadcastTo(out.dims);
    b = Widen(queue, b).BroadcastTo(out.dims);
    const Array result = Destination(queue, out, a.dtype, out.dims);
    queue.Call(acl::kLinalgCross, a, b, axis, result);
    Store(queue, out, result);
  });
}

}  // namespace jax_devops::ascend
