#include "cpu/pages.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jax_devops::cpu {

void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kMask = kHugePageBytes - 1;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kMask) & ~kMask, end = (start + bytes) & ~kMask;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace jax_devops::cpu
