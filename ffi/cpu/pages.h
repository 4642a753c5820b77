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

// The same for a result. The hint takes microseconds, and stays with memory that the allocator
// hands out again, as it does with all but very large blocks. So recent ones are remembered.
inline void PreferHugePagesOnce(void* data, int64_t bytes) {
  constexpr int64_t kMostReused = 16 << 20;
  constexpr int kRemembered = 16;
  if (bytes < kHugePage) return;
  thread_local struct {
    void* data;
    int64_t bytes;
  } recent[kRemembered] = {};
  auto& slot = recent[reinterpret_cast<uintptr_t>(data) / kHugePage % kRemembered];
  if (bytes <= kMostReused && slot.data == data && slot.bytes == bytes) return;
  slot = {data, bytes};
  PreferHugePages(data, bytes);
}

}  // namespace jax_devops::cpu
