// Strided arrays as the launchers of products see them, and copies of them in the workspace.
#pragma once

#include <array>

#include "gpu/kernels/product/params.h"
#include "gpu/runtime/device.h"

namespace jax_devops::gpu::product {

struct Axis {
  int64_t size = 1, stride = 0;
};

// An image array has its images on kOuter, and weights their filters; kChannel counts within a
// group. A matrix uses just kOuter and kChannel.
enum AxisName { kChannel, kX, kY, kZ, kGroup, kOuter, kFirstBatchAxis };

struct Tensor {
  const void* data = nullptr;
  Dtype dtype = Dtype::kF32;
  std::array<Axis, kFirstBatchAxis + kMaxBatchRank> axes;  // The fastest batch axis comes first.

  Tensor() = default;
  template <int N>
  Tensor(const void* data, Dtype dtype, const Batch<N>& batch, int array)
      : data(data), dtype(dtype) {
    for (int i = 0; i < batch.rank; ++i) {
      axes[kFirstBatchAxis + batch.rank - 1 - i] = {batch.dims[i], batch.strides[array][i]};
    }
  }

  Axis& operator[](int axis) { return axes[axis]; }
  const Axis& operator[](int axis) const { return axes[axis]; }
  int pack_size() const { return 16 / SizeOf(dtype); }
  bool empty() const;
  // Whether 16-byte accesses along `axis` cover the array.
  bool IsPacked(int axis) const;
  // The same, or one element serves all of `axis`.
  bool IsPackedOrShared(int axis) const { return axes[axis].stride == 0 || IsPacked(axis); }
  // Keeps `count` positions of `axis`: `first`, and every `step`-th after it.
  void Slice(int axis, int64_t first, int64_t step, int64_t count);
};

// Adds the batch axes to a nest over these arrays. The first has their sizes.
template <int N, class... Others>
void AddBatch(LoopNest<N>& nest, const Tensor& first, const Others&... others) {
  for (size_t axis = kFirstBatchAxis; axis < first.axes.size(); ++axis) {
    nest.Add(first[axis].size, {first[axis].stride, others[axis].stride...});
  }
}

// What is left of a call's workspace. A copy of it hands out the same memory again, which is safe
// because a stream runs its kernels in order.
class Workspace {
 public:
  explicit Workspace(const Stream& stream);
  int64_t bytes() const { return bytes_; }
  void* data() const { return next_; }
  void* Take(int64_t bytes);
  // Tells the planner that the next `bytes` will be used, without taking them.
  void Reserve(int64_t bytes) const { planner_->Reserve(taken_ + bytes); }

 private:
  const Planner* planner_;
  char* next_;
  int64_t bytes_, taken_ = 0;
};

// What Repack takes of the workspace.
int64_t RepackedBytes(const Tensor& tensor);

// Queues a copy that is packed along kChannel, whose size is rounded up with zeros.
Tensor Repack(const Tensor& tensor, Workspace& workspace, const Stream& stream);

}  // namespace jax_devops::gpu::product
