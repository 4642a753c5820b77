#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jax_devops::cpu {

inline constexpr int64_t kHugePage = 2 << 20;

// Asks the system to back the whole huge pages within this range as such, as NumPy does for its
// large arrays. Fresh memory then takes one page fault in place of 512, and those faults can cost
// more than the kernel that fills it. Only a hint: contents never change, and failure is ignored.
inline void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kMask = kHugePage - 1;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kMask) & ~kMask, end = (start + bytes) & ~kMask;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace jax_devops::cpu
