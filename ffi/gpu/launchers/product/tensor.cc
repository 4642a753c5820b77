#include "gpu/launchers/product/tensor.h"

#include <algorithm>

#include "gpu/kernels/product/tiles.h"

namespace jax_devops::gpu::product {
namespace {

constexpr int64_t kCacheLine = 128;

// Lays `tensor` out densely in the order of its axes, and returns the number of elements.
int64_t MakeDense(Tensor& tensor) {
  const int64_t pack = tensor.pack_size();
  tensor[kChannel] = {CeilDiv(tensor[kChannel].size, pack) * pack, 1};
  int64_t count = 1;
  for (Axis& axis : tensor.axes) {
    if (axis.stride == 0) continue;
    axis.stride = count;
    count *= axis.size;
  }
  return count;
}

}  // namespace

bool Tensor::empty() const {
  return std::ranges::any_of(axes, [](const Axis& axis) { return axis.size == 0; });
}

bool Tensor::IsPacked(int along) const {
  int64_t bits = axes[along].size;
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    if (axis != along && axes[axis].size > 1) bits |= axes[axis].stride;
  }
  return axes[along].stride == 1 && bits % pack_size() == 0 && Alignment({data}) == 16;
}

void Tensor::Slice(int axis, int64_t first, int64_t step, int64_t count) {
  data = static_cast<const char*>(data) + first * axes[axis].stride * SizeOf(dtype);
  axes[axis] = {count, count > 1 ? axes[axis].stride * step : 0};
}

Workspace::Workspace(const Stream& stream) : planner_(&stream.planner) {
  const int64_t skipped =
      Min<int64_t>(-reinterpret_cast<uintptr_t>(stream.workspace) % 16, stream.workspace_bytes);
  next_ = static_cast<char*>(stream.workspace) + skipped;
  bytes_ = stream.workspace_bytes - skipped;
}

void* Workspace::Take(int64_t bytes) {
  Reserve(bytes);
  taken_ += bytes;
  next_ += bytes;
  bytes_ -= bytes;
  return next_ - bytes;
}

int64_t RepackedBytes(const Tensor& tensor) {
  Tensor copy = tensor;
  return CeilDiv(MakeDense(copy) * SizeOf(tensor.dtype), kCacheLine) * kCacheLine;
}

Tensor Repack(const Tensor& tensor, Workspace& workspace, const Stream& stream) {
  Tensor copy = tensor;
  MakeDense(copy);
  void* to = workspace.Take(RepackedBytes(tensor));
  copy.data = to;

  const Axis channels = tensor[kChannel];
  RepackParams params{{}, tensor.data, to, channels.size, channels.stride, {}};
  const auto add_packs = [&](int64_t count, int64_t step) {
    params.packs.Add(count, {step * channels.stride, step, step});
  };
  const auto add_axis = [&](int axis) {
    if (tensor[axis].stride == 0) return;
    params.packs.Add(tensor[axis].size, {tensor[axis].stride, copy[axis].stride, 0});
  };
  // In a transposing copy, neighbouring threads write two packs, a whole 32-byte sector, and then
  // move along the image, where their reads are neighbours.
  const int64_t pack = tensor.pack_size(), packs = copy[kChannel].size / pack;
  const int64_t together = channels.stride == 1 ? packs : 2 - packs % 2;
  add_packs(together, pack);
  for (const int axis : {kX, kY, kZ}) add_axis(axis);
  add_packs(packs / together, together * pack);
  for (int axis = kGroup; axis < std::ssize(tensor.axes); ++axis) add_axis(axis);
  Launch(stream, {"product_passes", "repack_" + std::to_string(SizeOf(tensor.dtype))},
         {CeilDiv(params.packs.count, kThreads), kThreads}, params);
  return copy;
}

}  // namespace jax_devops::gpu::product
