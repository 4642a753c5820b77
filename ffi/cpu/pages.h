#pragma once

#include <cstdint>

namespace jax_devops::cpu {

inline constexpr int64_t kHugePageBytes = int64_t{2} << 20;

// Asks the system to back the whole huge pages within this range as such, as NumPy does for its
// large arrays. Fresh memory then takes one page fault in place of 512, and those faults can cost
// more than the kernel that fills it. Only a hint: contents never change, and failure is ignored.
void PreferHugePages(void* data, int64_t bytes);

}  // namespace jax_devops::cpu
