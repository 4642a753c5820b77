// Compiles only if the prepared divisions are exact, up to the ends of their ranges.
#include <initializer_list>

#include "gpu/grid.h"

template <class Divisor, class Int>
constexpr bool IsExact(int bits) {
  const int64_t most = INT64_MAX >> (63 - bits);
  for (int shift = 0; shift < bits; ++shift) {
    const int64_t power = int64_t{1} << shift;
    for (const int64_t divisor : {power, power + 1, power + power / 3, power - 1 + power}) {
      const Divisor prepared(divisor);
      const int64_t top = most - most % divisor;
      for (const int64_t n : {int64_t{0}, divisor - 1, divisor, top - 1, top, most / 7, most}) {
        Int quotient = n;
        const int64_t remainder = prepared.Peel(quotient);
        if (quotient != n / divisor || remainder != n % divisor) return false;
      }
    }
  }
  return true;
}

static_assert(IsExact<jax_devops::gpu::Divisor, uint32_t>(31));
static_assert(IsExact<jax_devops::gpu::WideDivisor, int64_t>(63));
