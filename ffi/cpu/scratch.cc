#include "cpu/scratch.h"

#include <memory>
#include <new>
#include <vector>

#include "cpu/pages.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace jax_devops::cpu {
namespace {

constexpr std::align_val_t kCacheLine{64};

struct Slot {
  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kCacheLine); }
  };
  std::unique_ptr<void, Free> memory;
  int64_t bytes = 0;
};

// The n-th live block of a thread uses its n-th slot, so a repeated call finds slots that fit.
struct Stack {
  std::vector<Slot> slots;
  size_t depth = 0;
  int64_t bytes = 0;

  void Empty(Slot& slot) {
    bytes -= slot.bytes;
    slot = {};
  }
};

thread_local Stack stack;

}  // namespace

ScratchBlock::ScratchBlock(int64_t count, int64_t element_bytes) {
  int64_t bytes;
  if (__builtin_mul_overflow(count, element_bytes, &bytes) || bytes < 0) throw std::bad_alloc();
  if (stack.depth == stack.slots.size()) stack.slots.emplace_back();
  Slot& slot = stack.slots[stack.depth];
  if (slot.bytes < bytes) {
    stack.Empty(slot);
    slot.memory.reset(::operator new(bytes, kCacheLine));
    PreferHugePages(slot.memory.get(), bytes);
    slot.bytes = bytes;
    stack.bytes += bytes;
  }
  ++stack.depth;
  data_ = slot.memory.get();
#ifdef __SANITIZE_ADDRESS__
  // Lets AddressSanitizer see an overrun into the unused part of a slot.
  ASAN_POISON_MEMORY_REGION(data_, slot.bytes);
  ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
#endif
}

ScratchBlock::~ScratchBlock() {
  // While an outer block lives, inner ones come and go with every item: keep their slots.
  if (--stack.depth > 0) return;
  while (stack.bytes > kScratchKeptBytes) {
    Slot* largest = &stack.slots[0];
    for (Slot& slot : stack.slots) {
      if (slot.bytes > largest->bytes) largest = &slot;
    }
    stack.Empty(*largest);
  }
}

}  // namespace jax_devops::cpu
