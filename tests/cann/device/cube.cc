#include "device/cube.h"

namespace npu {

void MultiplyAdd(const float* a, const float* b, float* __restrict c, int64_t m, int64_t k,
                 int64_t n) {
  for (int64_t i = 0; i < m; ++i, a += k, c += n) {
    int64_t p = 0;
    for (; p + 4 <= k; p += 4) {
      const float* rows = b + p * n;
      for (int64_t j = 0; j < n; ++j) {
        c[j] += (a[p] * rows[j] + a[p + 1] * rows[n + j]) +
                (a[p + 2] * rows[2 * n + j] + a[p + 3] * rows[3 * n + j]);
      }
    }
    for (; p < k; ++p) {
      for (int64_t j = 0; j < n; ++j) c[j] += a[p] * b[p * n + j];
    }
  }
}

}  // namespace npu
