// Device addresses lie in a range that the host cannot touch, and are never used twice.
#pragma once

#include <cstddef>
#include <cstdint>

namespace npu {

// Both kinds start out full of NaN.
void* AllocateDevice(size_t bytes, int device);
void* AllocatePinned(size_t bytes);
void FreeDevice(void* address);
void FreePinned(void* address);

// The storage behind a range of one allocation on the device that is running work.
unsigned char* Resolve(const void* address, int64_t offset, size_t bytes);

bool IsPinned(const void* address, size_t bytes);
uint64_t DeviceBytesInUse(int device);

}  // namespace npu
