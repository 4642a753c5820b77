#include "gpu/kernels/elementwise.h"

#include "gpu/kernels/activate.h"
#include "gpu/launch.h"
#include "gpu/runtime/device.h"

namespace jax_devops::gpu {
namespace {

// `pack_size` is 0 where the arrays are not aligned for packs.
template <class Params>
void LaunchPacked(const Stream& stream, const Kernel& kernel, const ops::Elementwise& op,
                  int pack_size, Params params) {
  const int64_t packs = pack_size ? op.count / pack_size : 0;
  const int64_t pack_blocks = CeilDiv(packs, kElementwiseThreads * kElementwisePacks);
  const int64_t blocks = pack_blocks + CeilDiv(op.count - packs * pack_size, kElementwiseThreads);
  static_cast<Elements&>(params) = {{}, op.x, op.y, op.count, packs, pack_blocks};
  Launch(stream, kernel, {blocks, kElementwiseThreads}, params);
}

int PackSize(const ops::Elementwise& op) {
  return Alignment({op.x, op.y}) == 16 ? 16 / SizeOf(op.dtype) : 0;
}

template <class Params>
void Map(const Stream& stream, const char* name, const ops::Elementwise& op, Params params) {
  LaunchPacked(stream, {"elementwise", name + Suffix(op.dtype)}, op, PackSize(op), params);
}

void Copy(const Stream& stream, const ops::Elementwise& op) {
  if (op.x == op.y) return;
  const ops::Elementwise bytes{Dtype::kU8, op.x, op.y, op.count * SizeOf(op.dtype)};
  LaunchPacked(stream, {"elementwise", "copy"}, bytes, PackSize(bytes), Elements{});
}

void Apply(const Stream& stream, const ops::Activate& op, const void* dy) {
  LaunchPacked(stream, {"activate", "activate_" + Suffix(op.dtype)}, op,
               Alignment({dy}) == 16 ? PackSize(op) : 0, ActivateParams{{}, dy, op.activation});
}

// The type that a cast kernel holds values of this one in.
Dtype Widened(Dtype dtype) {
  if (IsFloat(dtype)) return ComputeType(dtype);
  if (dtype == Dtype::kU32) return Dtype::kU64;
  return SizeOf(dtype) == 8 ? dtype : Dtype::kI32;
}

}  // namespace

void Run(const ops::Relu& op, const Stream& stream) {
  if (op.dtype >= Dtype::kU8 && op.dtype <= Dtype::kU64) return Copy(stream, op);
  Map(stream, "relu_", op, Elements{});
}

void Run(const ops::LeakyRelu& op, const Stream& stream) {
  Map(stream, "leaky_relu_", op, AlphaParams{{}, op.alpha, 0});
}

void Run(const ops::Celu& op, const Stream& stream) {
  Map(stream, "celu_", op, AlphaParams{{}, op.alpha, 1 / op.alpha});
}

void Run(const ops::Activate& op, const Stream& stream) { Apply(stream, op, nullptr); }

void Run(const ops::ActivateGrad& op, const Stream& stream) { Apply(stream, op, op.dy); }

void Run(const ops::Round& op, const Stream& stream) {
  if (IsFloat(op.dtype)) return Map(stream, "round_", op, RoundParams{{}, op.power, op.decimals});
  if (op.decimals >= 0) return Copy(stream, op);
  // No 64-bit integer reaches half of 10^20.
  if (op.decimals <= -20) return Zero(stream, op.y, op.count * SizeOf(op.dtype));
  int64_t half_power = 5;
  for (int digit = 1; digit < -op.decimals; ++digit) half_power *= 10;
  Map(stream, "round_", op, RoundIntegerParams{{}, WideDivisor(half_power)});
}

void Run(const ops::Cast& op, const Stream& stream) {
  const bool same_bits =
      IsInteger(op.dtype) && IsInteger(op.to) && SizeOf(op.dtype) == SizeOf(op.to);
  if (op.dtype == op.to || same_bits) return Copy(stream, op);
  LaunchPacked(stream, {"cast", "cast_" + Suffix(Widened(op.dtype))}, op,
               Alignment({op.x, op.y}) == 16 ? kCastPackSize : 0, CastParams{{}, op.dtype, op.to});
}

}  // namespace jax_devops::gpu
