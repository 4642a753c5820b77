#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ascend/cann/acl.h"
#include "core/dtype.h"

namespace jax_devops::ascend {

using Dims = std::vector<int64_t>;

int64_t Product(const Dims& dims);
Dims DenseStrides(const Dims& dims);
Dims Joined(Dims first, const Dims& second);
// The shape that both broadcast to.
Dims Broadcast(const Dims& a, const Dims& b);

// A strided view of device memory. Negative axes count from the end.
struct Array {
  // CANN wants this aligned to 32 bytes, so a view moves by `offset` instead.
  const void* data = nullptr;
  Dtype dtype = Dtype::kF32;
  Dims dims = {};
  Dims strides = {};  // These and `offset` count elements.
  int64_t offset = 0;
  acl::Format format = acl::Format::kNd;
  std::shared_ptr<void> owner = {};  // Set for scratch memory.

  static Array Dense(const void* data, Dtype dtype, const Dims& dims, int64_t offset = 0);

  // An optional operand that is absent has no data.
  explicit operator bool() const { return data != nullptr; }
  bool SameAs(const Array& other) const;
  bool IsDense() const;
  int64_t dim(int axis) const { return dims[Index(axis)]; }
  // Elements from `data` to the end of the view.
  int64_t extent() const;

  Array View(Dims new_dims, Dims new_strides) const;
  Array Reshape(const Dims& new_dims) const;  // Of a dense array.
  Array Slice(int axis, int64_t start, int64_t length) const;
  Array Permute(const std::vector<int>& axes) const;
  Array SwapAxes(int a, int b) const;
  Array BroadcastTo(const Dims& new_dims) const;
  // Gives size 1 to each axis with stride 0, which is how CANN's operators broadcast.
  Array Unrepeated() const;
  Array As(acl::Format new_format) const;

 private:
  size_t Index(int axis) const { return axis < 0 ? dims.size() + axis : axis; }
};

}  // namespace jax_devops::ascend
