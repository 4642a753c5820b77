#include "machine/memory.h"

#include <algorithm>

#include "machine/fault.h"

namespace amd {

const Region& GlobalMemory::Require(u64 address, u64 bytes, bool write) const {
  if (const Region* region = Find(address, bytes, write)) return *region;
  if (const Region* region = Find(address, bytes, false)) {
    Fail("write to ", region->name, ", which is read-only");
  }
  const auto distance = [&](const Region& region) {
    if (address < region.begin) return region.begin - address;
    return std::max(address - region.begin, region.size) - region.size;
  };
  const Region& nearest = *std::ranges::min_element(regions_, {}, distance);
  Fail(write ? "write" : "read", " outside the call's buffers: ", bytes, " bytes at offset ",
       static_cast<i64>(address - nearest.begin), " of ", nearest.name, ", which has ",
       nearest.size);
}

}  // namespace amd
