#include "device/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "device/machine.h"

namespace npu {
namespace {

struct Allocation {
  std::vector<unsigned char> bytes;
  int device = -1;
};

using Allocations = std::map<uintptr_t, Allocation>;

Allocations& device_memory = *new Allocations;
Allocations& pinned_memory = *new Allocations;

constexpr unsigned char kPoison = 0xFF;
constexpr size_t kAlignment = 64;

uintptr_t FreshAddress(size_t bytes) {
  constexpr size_t kRange = size_t{1} << 34;
  static uintptr_t next = 0, end = 0;
  const size_t taken = (bytes / kAlignment + 2) * kAlignment;
  if (end - next < taken) {
    const size_t size = std::max(kRange, taken);
    void* range =
        mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    Expect(range != MAP_FAILED, kNoMemory, "out of address space");
    next = reinterpret_cast<uintptr_t>(range);
    end = next + size;
  }
  return std::exchange(next, next + taken);
}

// The allocation that `address` points into, if it also holds the range that starts at `offset`.
Allocations::value_type* Holder(Allocations& all, const void* address, int64_t offset,
                                size_t bytes) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  auto found = all.upper_bound(at);
  if (found == all.begin()) return nullptr;
  --found;
  const uintptr_t first = at + offset, end = found->first + found->second.bytes.size();
  return at < end && first >= found->first && first + bytes <= end ? &*found : nullptr;
}

}  // namespace

void* AllocateDevice(size_t bytes, int device) {
  const Machine& machine = TheMachine();
  Expect(bytes <= machine.capacity && DeviceBytesInUse(device) + bytes <= machine.capacity,
         kNoMemory, "out of device memory");
  const size_t padded = (bytes + 31) / 32 * 32 + (machine.chip == Chip::k950 ? 0 : 32);
  const uintptr_t address = FreshAddress(padded);
  device_memory[address] = {std::vector<unsigned char>(padded, kPoison), device};
  Register(reinterpret_cast<void*>(address), "device block");
  return reinterpret_cast<void*>(address);
}

void* AllocatePinned(size_t bytes) {
  std::vector<unsigned char> storage(bytes, kPoison);
  void* address = storage.data();
  pinned_memory[reinterpret_cast<uintptr_t>(address)].bytes = std::move(storage);
  Register(address, "pinned block");
  return address;
}

void FreeDevice(void* address) {
  Unregister(address, "device block");
  device_memory.erase(reinterpret_cast<uintptr_t>(address));
}

void FreePinned(void* address) {
  Unregister(address, "pinned block");
  pinned_memory.erase(reinterpret_cast<uintptr_t>(address));
}

unsigned char* Resolve(const void* address, int64_t offset, size_t bytes) {
  auto* holder = Holder(device_memory, address, offset, bytes);
  Demand(holder, "device work touches memory that is not allocated", kVectorCoreException);
  auto& [start, allocation] = *holder;
  Demand(allocation.device == TheMachine().last_device, "the memory is another device's",
         kVectorCoreException);
  return allocation.bytes.data() + (reinterpret_cast<uintptr_t>(address) + offset - start);
}

bool IsPinned(const void* address, size_t bytes) {
  return Holder(pinned_memory, address, 0, bytes);
}

uint64_t DeviceBytesInUse(int device) {
  uint64_t total = 0;
  for (const auto& [start, allocation] : device_memory) {
    if (allocation.device == device) total += allocation.bytes.size();
  }
  return total;
}

}  // namespace npu
