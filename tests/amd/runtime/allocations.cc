// HIP's functions for memory. A device's memory is the host's.
#include <cstring>

#include "runtime/api.h"

namespace amd {
namespace {

const std::pair<char* const, Allocation>& Holder(void* address) {
  auto found = state.allocations.upper_bound(static_cast<char*>(address));
  Require(found != state.allocations.begin(), kInvalidValue, "not in any allocation");
  --found;
  Require(address < found->first + found->second.size, kInvalidValue, "not in any allocation");
  return *found;
}

int QueueCopy(const char* name, void* to, const void* from, size_t bytes, Stream* stream) {
  return Api(name, [&](Lock& lock) { Queue(stream, CopyWork(to, from, bytes), lock); });
}

int QueueFill(const char* name, char* to, u32 element_bytes, u32 value, size_t count,
              Stream* stream) {
  const FillParams params = {to, element_bytes, 1, 0, value, count};
  return Api(name, [&](Lock& lock) { Queue(stream, FillWork(params), lock); });
}

}  // namespace

void* Allocate(size_t size, int device) {
  constexpr size_t kPage = 4096;
  RequireNoCapture();
  void* data = nullptr;
  Require(size <= kMemoryBytes && posix_memalign(&data, kPage, size) == 0, kOutOfMemory);
  // NaNs, so that an element that no kernel writes cannot pass for right.
  if (device != kHost) std::memset(data, 0xff, size);
  state.allocations[static_cast<char*>(data)] = {size, device};
  return data;
}

void Free(void* data) {
  Require(!data || state.allocations.erase(static_cast<char*>(data)), kInvalidValue);
  std::free(data);
}

Work CopyWork(void* to, const void* from, size_t bytes) {
  return {[=] { std::memmove(to, from, bytes); }};
}

Work FillWork(const FillParams& params) {
  Require(params.height == 1, kInvalidValue, "fills of several rows are not modelled");
  return {[params] {
    for (size_t i = 0; i < params.width; ++i) {
      std::memcpy(params.to + i * params.element_bytes, &params.value, params.element_bytes);
    }
  }};
}

AMD_EXPORT int hipDeviceTotalMem(size_t* total) {
  return Api(__func__, [&](Lock&) { *total = kMemoryBytes; });
}

AMD_EXPORT int hipMemGetInfo(size_t* free, size_t* total) {
  return Api(__func__, [&](Lock&) { *free = *total = kMemoryBytes; });
}

AMD_EXPORT int hipMalloc(void** data, size_t size) {
  return Api(__func__, [&](Lock&) { *data = Allocate(size, current_device); });
}

AMD_EXPORT int hipHostMalloc(void** data, size_t size) {
  return Api(__func__, [&](Lock&) { *data = Allocate(size, kHost); });
}

AMD_EXPORT int hipFree(void* data) {
  return Api(__func__, [&](Lock&) { Free(data); });
}

AMD_EXPORT int hipHostFree(void* data) { return hipFree(data); }

// Copies treat all host memory alike, so there is nothing to pin.
AMD_EXPORT int hipHostRegister() { return 0; }
AMD_EXPORT int hipHostUnregister() { return 0; }

AMD_EXPORT int hipMemGetAddressRange(void** base, size_t* size, void* address) {
  return Api(__func__, [&](Lock&) {
    const auto& [start, allocation] = Holder(address);
    *base = start;
    *size = allocation.size;
  });
}

AMD_EXPORT int hipPointerGetAttribute(u32* value, int attribute, void* address) {
  constexpr int kMemoryTypeAttribute = 2, kHostType = 1, kDeviceType = 2;
  return Api(__func__, [&](Lock&) {
    Require(attribute == kMemoryTypeAttribute, kInvalidValue, "only the memory type is modelled");
    *value = Holder(address).second.device == kHost ? kHostType : kDeviceType;
  });
}

// XLA asks this of host arrays, and takes a failure to mean that they are not pinned.
AMD_EXPORT int hipDrvPointerGetAttributes() { return kInvalidValue; }

AMD_EXPORT int hipMemcpyDtoH(void* to, void* from, size_t bytes) {
  return QueueCopy(__func__, to, from, bytes, nullptr);
}

AMD_EXPORT int hipMemcpyHtoD(void* to, void* from, size_t bytes) {
  return QueueCopy(__func__, to, from, bytes, nullptr);
}

AMD_EXPORT int hipMemcpyDtoHAsync(void* to, void* from, size_t bytes, Stream* stream) {
  return QueueCopy(__func__, to, from, bytes, stream);
}

AMD_EXPORT int hipMemcpyHtoDAsync(void* to, void* from, size_t bytes, Stream* stream) {
  return QueueCopy(__func__, to, from, bytes, stream);
}

AMD_EXPORT int hipMemcpyDtoDAsync(void* to, void* from, size_t bytes, Stream* stream) {
  return QueueCopy(__func__, to, from, bytes, stream);
}

AMD_EXPORT int hipMemcpyAsync(void* to, void* from, size_t bytes, int /*kind*/, Stream* stream) {
  return QueueCopy(__func__, to, from, bytes, stream);
}

AMD_EXPORT int hipMemsetAsync(char* to, u32 value, size_t count, Stream* stream) {
  return QueueFill(__func__, to, 1, value, count, stream);
}

AMD_EXPORT int hipMemsetD32Async(char* to, u32 value, size_t count, Stream* stream) {
  return QueueFill(__func__, to, 4, value, count, stream);
}

}  // namespace amd
