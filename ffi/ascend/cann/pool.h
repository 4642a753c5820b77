#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>

namespace jax_devops::ascend {

// Keeps memory for reuse, since CANN allocates slowly. A pool serves one stream and one thread at a
// time. The stream runs in order, so a device block may be reused while its work is still queued.
class MemoryPool {
 public:
  enum class Kind { kDevice, kPinnedHost };

  // `make_room` is called once when memory runs out, before the allocation is tried again.
  MemoryPool(Kind kind, std::function<void()> make_room)
      : kind_(kind), make_room_(std::move(make_room)) {}
  MemoryPool(const MemoryPool&) = delete;
  ~MemoryPool() { Clear(); }

  // The block comes back when its last owner goes, which must be before the pool does.
  std::shared_ptr<void> Take(size_t bytes);

  // These two free idle blocks, so the stream must have no work left.
  void Clear() noexcept;
  // Ends a call. A pool that has grown large keeps only what that call used.
  void Trim() noexcept;

 private:
  struct Block {
    void* data;
    bool used;  // Since the last Trim.
  };
  using Blocks = std::multimap<size_t, Block>;

  void* Allocate(size_t bytes);
  void Free(void* data) const noexcept;

  Kind kind_;
  std::function<void()> make_room_;
  Blocks idle_;
};

}  // namespace jax_devops::ascend
