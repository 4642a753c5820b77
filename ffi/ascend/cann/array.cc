#include "ascend/cann/array.h"

#include <utility>

#include "core/error.h"

namespace jax_devops::ascend {

int64_t Product(const Dims& dims) {
  // Leaves room to count bytes, and to round them up.
  constexpr int64_t kLimit = int64_t{1} << 58;
  int64_t product = 1;
  for (int64_t size : dims) {
    Require(!__builtin_mul_overflow(product, size, &product) && product < kLimit,
            "an intermediate array on the NPU would have too many elements");
  }
  return product;
}

Dims DenseStrides(const Dims& dims) {
  Dims strides(dims.size(), 1);
  for (size_t axis = dims.size(); axis > 1; --axis) {
    strides[axis - 2] = Product({strides[axis - 1], dims[axis - 1]});
  }
  return strides;
}

Dims Joined(Dims first, const Dims& second) {
  for (int64_t size : second) first.push_back(size);
  return first;
}

Dims Broadcast(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return Broadcast(b, a);
  Dims dims = a;
  for (size_t axis = 0; axis < b.size(); ++axis) {
    if (b[axis] != 1) dims[a.size() - b.size() + axis] = b[axis];
  }
  return dims;
}

Array Array::Dense(const void* data, Dtype dtype, const Dims& dims, int64_t offset) {
  return {data, dtype, dims, DenseStrides(dims), offset};
}

bool Array::SameAs(const Array& other) const {
  return data == other.data && dtype == other.dtype && dims == other.dims &&
         strides == other.strides && offset == other.offset;
}

bool Array::IsDense() const {
  const Dims dense = DenseStrides(dims);
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] != 1 && strides[axis] != dense[axis]) return false;
  }
  return true;
}

int64_t Array::extent() const {
  int64_t last = offset;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] == 0) return 0;
    last += (dims[axis] - 1) * strides[axis];
  }
  return last + 1;
}

Array Array::View(Dims new_dims, Dims new_strides) const {
  return {data, dtype, std::move(new_dims), std::move(new_strides), offset, acl::Format::kNd,
          owner};
}

Array Array::Reshape(const Dims& new_dims) const { return View(new_dims, DenseStrides(new_dims)); }

Array Array::Slice(int axis, int64_t start, int64_t length) const {
  Array view = *this;
  view.offset += start * strides[Index(axis)];
  view.dims[Index(axis)] = length;
  return view;
}

Array Array::Permute(const std::vector<int>& axes) const {
  Array view = View({}, {});
  for (int axis : axes) {
    view.dims.push_back(dims[axis]);
    view.strides.push_back(strides[axis]);
  }
  return view;
}

Array Array::SwapAxes(int a, int b) const {
  Array view = *this;
  std::swap(view.dims[Index(a)], view.dims[Index(b)]);
  std::swap(view.strides[Index(a)], view.strides[Index(b)]);
  return view;
}

Array Array::BroadcastTo(const Dims& new_dims) const {
  Array view = View(new_dims, Dims(new_dims.size(), 0));
  const size_t added = new_dims.size() - dims.size();
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] == new_dims[added + axis]) view.strides[added + axis] = strides[axis];
  }
  return view;
}

Array Array::Unrepeated() const {
  Array view = *this;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (strides[axis] == 0 && dims[axis] > 1) view.dims[axis] = 1;
  }
  return view;
}

Array Array::As(acl::Format new_format) const {
  Array view = *this;
  view.format = new_format;
  return view;
}

}  // namespace jax_devops::ascend
