#include "ascend/saturation.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>

namespace jax_devops::ascend {
namespace {

// Without their signs, floats are ordered as their bits are, with NaN above Inf.
template <class Bits>
Bits LargestBits(const void* data, int64_t count) {
  constexpr Bits kUnsigned = Bits(~Bits{0}) >> 1;
  Bits largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, static_cast<const Bits*>(data) + i, sizeof bits);
    largest = std::max<Bits>(largest, bits & kUnsigned);
  }
  return largest;
}

double HalfValue(uint16_t bits) {
  if (bits >= 0x7C00) return INFINITY;
  const int exponent = std::max(bits >> 10, 1);
  return std::ldexp(bits - ((exponent - 1) << 10), exponent - 25);
}

double Largest(const void* data, Dtype dtype, int64_t count) {
  switch (dtype) {
    case Dtype::kF16:
      return HalfValue(LargestBits<uint16_t>(data, count));
    case Dtype::kBF16:
      return std::bit_cast<float>(uint32_t{LargestBits<uint16_t>(data, count)} << 16);
    case Dtype::kF32:
      return std::bit_cast<float>(LargestBits<uint32_t>(data, count));
    case Dtype::kF64:
      return std::bit_cast<double>(LargestBits<uint64_t>(data, count));
    case Dtype::kC64:
      return Largest(data, Dtype::kF32, 2 * count);
    case Dtype::kC128:
      return Largest(data, Dtype::kF64, 2 * count);
    default:
      return 0;
  }
}

}  // namespace

double LargestMagnitude(const void* data, Dtype dtype, int64_t count) {
  const double largest = Largest(data, dtype, count);
  return std::isnan(largest) ? INFINITY : largest;
}

bool IsModerate(double value) { return std::abs(value) <= 0x1p60; }

bool ReachesLimit(const void* data, Dtype dtype, int64_t count) {
  return LargestMagnitude(data, dtype, count) >= (dtype == Dtype::kF16 ? 65504 : FLT_MAX);
}

bool StepsStayFinite(const ops::LeakyRelu& op) { return IsModerate(op.alpha); }

bool StepsStayFinite(const ops::Celu& op) {
  constexpr double kLargestExponent = 88;
  return op.alpha > 0 || LargestMagnitude(op.x, op.dtype, op.count) < -op.alpha * kLargestExponent;
}

bool StepsStayFinite(const ops::Round& op) { return IsInteger(op.dtype) || IsModerate(op.power); }

bool StepsStayFinite(const ops::BatchNorm& op) {
  const auto is_safe = [&](float var) {
    const float sum = var + static_cast<float>(op.epsilon);
    return sum > 0 && IsModerate(sum) && IsModerate(1.0 / sum);
  };
  if (op.dtype == Dtype::kF64) return true;  // CANN refuses it.
  const auto* var = static_cast<const float*>(op.var);
  return std::all_of(var, var + op.batch.At(op.batch.count - 1)[op.kVar] + op.channels, is_safe);
}

// A sum of squares must not overflow, nor the variance be 0 with no epsilon.
bool StepsStayFinite(const ops::Norm& op) {
  const int64_t example = op.outer * op.channels * op.positions;
  const double largest =
      LargestMagnitude(op.x, op.dtype, op.batch.At(op.batch.count - 1)[op.kX] + example);
  const double length = op.channels / op.groups * (op.per_position ? 1 : op.positions);
  return IsModerate(largest * std::sqrt(length)) && IsModerate(op.epsilon) &&
         IsModerate(1 / op.epsilon);
}

bool StepsStayFinite(const ops::Gemm& op) { return IsModerate(op.alpha) && IsModerate(op.beta); }

}  // namespace jax_devops::ascend
