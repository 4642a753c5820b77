// Global memory: the host's own, limited to the buffers of the current call.
#pragma once

#include <string>
#include <vector>

#include "machine/numbers.h"

namespace amd {

struct Region {
  std::string name;
  u64 begin;
  u64 size;
  bool writable;
  bool counted = true;  // Whether accesses count as global traffic.

  bool Holds(u64 address, u64 bytes) const {
    return address - begin <= size && bytes <= size - (address - begin);
  }
};

class GlobalMemory {
 public:
  explicit GlobalMemory(std::vector<Region> regions) : regions_(std::move(regions)) {}

  // The region that permits the access, or null.
  const Region* Find(u64 address, u64 bytes, bool write) const {
    for (const Region& region : regions_) {
      if (region.Holds(address, bytes) && (region.writable || !write)) return &region;
    }
    return nullptr;
  }

  // As Find, but fails where that gives null.
  const Region& Require(u64 address, u64 bytes, bool write) const;

 private:
  std::vector<Region> regions_;
};

}  // namespace amd
