#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "ops/parse.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

constexpr int64_t kMaxDecimals = 400;

// Returns x. The result has the same dtype unless the caller asks which it is.
Buffer ParseElementwise(Call& call, Elementwise& op, Dtype* result_dtype = nullptr) {
  const Buffer x = call.Operand("x"), y = call.Result("y");
  RequireShape(y, x.shape);
  if (result_dtype) {
    *result_dtype = y.dtype;
  } else {
    RequireDtype(y, x.dtype);
    call.AllowInPlace();
  }
  op = {x.dtype, x.data, y.data, x.shape.count()};
  return x;
}

// Correctly rounded, which std::pow does not promise.
double PowerOfTen(int exponent, Dtype dtype) {
  const std::string text = "1e" + std::to_string(exponent);
  if (ComputeType(dtype) == Dtype::kF64) return std::strtod(text.c_str(), nullptr);
  return std::strtof(text.c_str(), nullptr);
}

template <class T>
bool IsNormal(double value) {
  return std::abs(value) >= std::numeric_limits<T>::min() &&
         std::abs(value) <= std::numeric_limits<T>::max();
}

}  // namespace

void Parse(Call& call, Relu& op) {
  const Buffer x = ParseElementwise(call, op);
  RequireKind(x, IsFloat(x.dtype) || IsInteger(x.dtype), "a float or an integer");
}

void Parse(Call& call, LeakyRelu& op) {
  RequireFloat(ParseElementwise(call, op));
  op.alpha = call.Float("alpha");
}

void Parse(Call& call, Celu& op) {
  RequireFloat(ParseElementwise(call, op));
  op.alpha = call.Float("alpha");
  Require(op.dtype == Dtype::kF64 ? IsNormal<double>(op.alpha) : IsNormal<float>(op.alpha),
          "alpha must be finite and not 0 in ", NameOf(ComputeType(op.dtype)), ", got ", op.alpha);
}

void Parse(Call& call, Round& op) {
  const Buffer x = ParseElementwise(call, op);
  RequireKind(x, IsFloat(x.dtype) || x.dtype == Dtype::kI32 || x.dtype == Dtype::kI64,
              "a float, int32 or int64");
  op.decimals = static_cast<int32_t>(std::clamp(call.Int("decimals"), -kMaxDecimals, kMaxDecimals));
  op.power = PowerOfTen(std::abs(op.decimals), x.dtype);
}

void Parse(Call& call, Cast& op) {
  const Buffer x = ParseElementwise(call, op, &op.to);
  RequireKind(x, !IsComplex(x.dtype), "a float, an integer or bool");
  Require(!IsComplex(op.to), "y must be a float, an integer or bool, got ", NameOf(op.to));
}

}  // namespace jax_devops::ops
