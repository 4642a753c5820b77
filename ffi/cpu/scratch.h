// Working memory that each thread keeps between calls, since fresh pages cost more than most
// kernels. Kernels use it through kernels/tasks.h.
#pragma once

#include <cstdint>

namespace jax_devops::cpu {

// The most that a thread keeps. A larger request works, but is allocated afresh each time.
inline constexpr int64_t kScratchKeptBytes = int64_t{32} << 20;

// Uninitialized memory, aligned to a cache line. It must be a local variable: the thread that made
// it destroys it, last made first. Other threads may use the memory meanwhile.
class ScratchBlock {
 public:
  // Throws std::bad_alloc, also if the size overflows.
  ScratchBlock(int64_t count, int64_t element_bytes);
  ~ScratchBlock();
  ScratchBlock(const ScratchBlock&) = delete;
  ScratchBlock& operator=(const ScratchBlock&) = delete;

  [[gnu::always_inline]] void* data() const { return data_; }

 private:
  void* data_;
};

}  // namespace jax_devops::cpu
