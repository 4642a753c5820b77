#pragma once

#include <cstdint>

namespace npu {

// The matrix unit: c [m, n] += a [m, k] @ b [k, n], summed in float32.
void MultiplyAdd(const float* a, const float* b, float* c, int64_t m, int64_t k, int64_t n);

}  // namespace npu
