#include "device/tensor.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "device/machine.h"
#include "device/memory.h"

namespace npu {
namespace {

// Calls visit(memory, bytes) for each run of neighbouring elements, in order.
template <class Visit>
void ForEachRun(const Tensor& tensor, Visit visit) {
  const int64_t count = Count(tensor.shape), width = Width(tensor.type);
  if (count == 0) return;
  int64_t span = 1, run = 1;
  int axes = tensor.rank();
  for (int axis = 0; axis < axes; ++axis) span += (tensor.shape[axis] - 1) * tensor.strides[axis];
  while (axes > 0 && (tensor.strides[axes - 1] == run || tensor.shape[axes - 1] == 1)) {
    run *= tensor.shape[--axes];
  }
  unsigned char* memory = Resolve(tensor.data, tensor.offset * width, span * width);
  Sizes index(axes);
  for (int64_t done = 0, at = 0; done < count; done += run) {
    visit(memory + at * width, run * width);
    for (int axis = axes - 1; axis >= 0; --axis) {
      at += tensor.strides[axis];
      if (++index[axis] < tensor.shape[axis]) break;
      at -= std::exchange(index[axis], 0) * tensor.strides[axis];
    }
  }
}

void Gather(const Tensor& tensor, void* out) {
  auto* next = static_cast<unsigned char*>(out);
  ForEachRun(tensor, [&](unsigned char* run, size_t size) { next = std::copy_n(run, size, next); });
}

void Scatter(const Tensor& tensor, const void* in) {
  auto* next = static_cast<const unsigned char*>(in);
  ForEachRun(tensor, [&](unsigned char* run, size_t size) {
    std::memcpy(run, std::exchange(next, next + size), size);
  });
}

}  // namespace

int64_t Count(const Sizes& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

Sizes Common(const Sizes& a, const Sizes& b) {
  Sizes common(std::max(a.size(), b.size()));
  for (size_t back = 1; back <= common.size(); ++back) {
    const int64_t x = back <= a.size() ? a.end()[-back] : 1,
                  y = back <= b.size() ? b.end()[-back] : 1;
    Expect(x == y || x == 1 || y == 1, kBadOperand, "the shapes do not broadcast");
    common.end()[-back] = x == 1 ? y : x;
  }
  return common;
}

bool Tensor::IsContiguous() const {
  int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; expected *= shape[axis--]) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
  }
  return true;
}

int Tensor::Axis(int64_t axis) const {
  Expect(axis >= -rank() && axis < rank(), kBadOperand, "dimension out of range");
  return static_cast<int>(axis < 0 ? axis + rank() : axis);
}

Tensor Tensor::Expanded(const Sizes& to) const {
  Tensor view = *this;
  for (int axis = 0; axis < rank(); ++axis) view.strides[axis] *= shape[axis] != 1;
  view.strides.insert(view.strides.begin(), to.size() - shape.size(), 0);
  view.shape = to;
  return view;
}

Tensor Tensor::MovedLast(int axis) const {
  Tensor view = *this;
  for (Sizes* each : {&view.shape, &view.strides}) {
    std::rotate(each->begin() + axis, each->begin() + axis + 1, each->end());
  }
  return view;
}

Tensor Tensor::Part(int which) const {
  Tensor view = *this;
  view.type = type == C64 ? F32 : F64;
  view.offset = 2 * offset + which;
  for (int64_t& stride : view.strides) stride *= 2;
  return view;
}

Bytes Tensor::LoadBytes() const {
  Bytes bytes(Count(shape) * Width(type));
  Gather(*this, bytes.data());
  return bytes;
}

Numbers Tensor::Load() const {
  const Bytes bytes = LoadBytes();
  const int width = Width(type);
  Numbers values(Count(shape));
  for (size_t i = 0; i < values.size(); ++i) values[i] = Decode(type, &bytes[i * width]);
  return values;
}

std::vector<float> Tensor::LoadFloats() const {
  if (type != F32) {
    const Numbers values = Load();
    return {values.begin(), values.end()};
  }
  std::vector<float> values(Count(shape));
  Gather(*this, values.data());
  return values;
}

void Tensor::StoreBytes(const Bytes& bytes) const { Scatter(*this, bytes.data()); }

void Tensor::Store(const Numbers& values) const {
  const int width = Width(type);
  Bytes bytes(values.size() * width);
  const bool saturating = TheMachine().saturating;
  for (size_t i = 0; i < values.size(); ++i) {
    Encode(type, saturating ? Saturated(type, values[i]) : values[i], &bytes[i * width]);
  }
  StoreBytes(bytes);
}

void Tensor::StoreFloats(const std::vector<float>& values) const {
  if (type == F32 && !TheMachine().saturating) return Scatter(*this, values.data());
  Store({values.begin(), values.end()});
}

}  // namespace npu
