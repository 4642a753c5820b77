// HIP's functions for errors, versions and devices.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "runtime/api.h"

namespace amd {
namespace {

constexpr int kHipVersion = 70200000;
constexpr int kThreadsPerBlock = 1024, kThreadsPerUnit = 2048, kRegistersPerUnit = 65536;
constexpr std::array<int, 3> kLargestGrid = {INT32_MAX, 65535, 65535};

const char* Describe(int status) {
  static const std::map<int, const char*> kTexts = {
      {0, "no error"},
      {kInvalidValue, "invalid argument"},
      {kOutOfMemory, "out of memory"},
      {kNoDevice, "no ROCm-capable device is detected"},
      {kInvalidDevice, "invalid device ordinal"},
      {kInvalidImage, "device kernel image is invalid"},
      {kNoBinaryForGpu, "no kernel image is available for execution on the device"},
      {kInvalidHandle, "invalid resource handle"},
      {kNotFound, "named symbol not found"},
      {kLaunchFailure, "unspecified launch failure"},
      {kCaptureUnsupported, "operation not permitted when stream is capturing"}};
  return kTexts.contains(status) ? kTexts.at(status) : "unknown error";
}

// Launchers choose tiles by how full the GPU gets. With few units, small problems reach them all.
int ComputeUnits() {
  const char* count = std::getenv("AMD_EMULATOR_COMPUTE_UNITS");
  return count ? ParseInteger(count) : 4;
}

Architecture ClaimedBy(int ordinal) {
  const Architecture& own = DeviceAt(ordinal).architecture;
  return state.pose.empty() ? own : Architecture{state.pose};
}

void WriteName(char* name, int size, int ordinal) {
  std::snprintf(name, size, "Emulated %s", ClaimedBy(ordinal).name.c_str());
}

// Offsets in hipDeviceProp_tR0600.
enum Property {
  kTotalGlobalMem = 288,
  kSharedMemPerBlock = 296,
  kRegsPerBlock = 304,
  kWarpSize = 308,
  kMaxThreadsPerBlock = 320,
  kMaxThreadsDim = 324,
  kMaxGridSize = 336,
  kClockRate = 348,
  kMultiProcessorCount = 388,
  kMemoryClockRate = 608,
  kMemoryBusWidth = 612,
  kL2CacheSize = 616,
  kMaxThreadsPerMultiProcessor = 624,
  kSharedMemPerMultiprocessor = 640,
  kRegsPerMultiprocessor = 648,
  kSharedMemPerBlockOptin = 696,
  kGcnArchName = 1160,
  kMaxSharedMemoryPerMultiProcessor = 1416,
  kPropertiesEnd = 1472,
};

// hipDeviceAttribute_t
enum Attribute {
  kAttributeMaxGridDimX = 29,
  kAttributeMaxGridDimY = 30,
  kAttributeMaxGridDimZ = 31,
  kAttributeMaxThreadsPerMultiProcessor = 57,
  kAttributeMultiprocessorCount = 63,
  kAttributeMaxRegistersPerBlock = 71,
  kAttributeMaxRegistersPerMultiprocessor = 72,
  kAttributeMaxSharedMemoryPerBlock = 74,
  kAttributeSharedMemPerBlockOptin = 75,
  kAttributeWarpSize = 87,
  kAttributeMaxSharedMemoryPerMultiprocessor = 10002,
};

}  // namespace

// Adds what the emulator knows to HIP's own words.
AMD_EXPORT const char* hipGetErrorString(int status) {
  thread_local std::string text;
  text = Describe(status);
  if (status == last_refusal.status && !last_refusal.why.empty()) text += ": " + last_refusal.why;
  return text.c_str();
}

AMD_EXPORT int hipGetLastError() { return std::exchange(last_refusal, {}).status; }

AMD_EXPORT int hipInit() { return 0; }

AMD_EXPORT int hipRuntimeGetVersion(int* version) {
  return Api(__func__, [&](Lock&) { *version = kHipVersion; });
}

AMD_EXPORT int hipDriverGetVersion(int* version) { return hipRuntimeGetVersion(version); }

AMD_EXPORT int hipGetDeviceCount(int* count) {
  return Api(__func__, [&](Lock&) {
    *count = std::ranges::count(state.devices, true, &Device::listed);
    Require(*count > 0, kNoDevice);
  });
}

AMD_EXPORT int hipDeviceGet(int* device, int ordinal) {
  return Api(__func__, [&](Lock&) { *device = DeviceAt(ordinal).ordinal; });
}

AMD_EXPORT int hipGetDevice(int* ordinal) {
  return Api(__func__, [&](Lock&) { *ordinal = current_device; });
}

AMD_EXPORT int hipSetDevice(int ordinal) {
  return Api(__func__, [&](Lock&) { current_device = DeviceAt(ordinal).ordinal; });
}

AMD_EXPORT int hipDeviceGetName(char* name, int size, int ordinal) {
  return Api(__func__, [&](Lock&) { WriteName(name, size, ordinal); });
}

// A bus that no real device of this machine is likely to be on.
AMD_EXPORT int hipDeviceGetPCIBusId(char* id, int size, int ordinal) {
  return Api(__func__, [&](Lock&) { std::snprintf(id, size, "0000:%02x:00.0", 0xf0 + ordinal); });
}

AMD_EXPORT int hipDeviceCanAccessPeer(int* can) {
  return Api(__func__, [&](Lock&) { *can = 1; });
}

AMD_EXPORT int hipDeviceEnablePeerAccess(int peer) {
  return Api(__func__, [&](Lock&) { DeviceAt(peer); });
}

AMD_EXPORT int hipGetDevicePropertiesR0600(char* properties, int ordinal) {
  constexpr int kNameSize = 256;
  return Api(__func__, [&](Lock&) {
    const Architecture gpu = ClaimedBy(ordinal);
    const auto set = [&](Property offset, auto value) {
      std::memcpy(properties + offset, &value, sizeof(value));
    };
    std::memset(properties, 0, kPropertiesEnd);
    WriteName(properties, kNameSize, ordinal);
    std::snprintf(properties + kGcnArchName, kNameSize, "%s%s", gpu.name.c_str(),
                  gpu.generation() == 9 ? ":sramecc+:xnack-" : "");
    for (const Property lds : {kSharedMemPerBlock, kSharedMemPerMultiprocessor,
                               kSharedMemPerBlockOptin, kMaxSharedMemoryPerMultiProcessor}) {
      set(lds, size_t{gpu.lds_bytes()});
    }
    set(kTotalGlobalMem, kMemoryBytes);
    set(kWarpSize, gpu.lanes());
    set(kMultiProcessorCount, ComputeUnits());
    set(kRegsPerBlock, kRegistersPerUnit);
    set(kRegsPerMultiprocessor, kRegistersPerUnit);
    set(kMaxThreadsPerBlock, kThreadsPerBlock);
    set(kMaxThreadsDim, std::array{kThreadsPerBlock, kThreadsPerBlock, kThreadsPerBlock});
    set(kMaxThreadsPerMultiProcessor, kThreadsPerUnit);
    set(kMaxGridSize, kLargestGrid);
    // Only XLA's cost model reads these, which are near an MI300X's. Rates are in kHz.
    set(kClockRate, 2'000'000);
    set(kMemoryClockRate, 1'300'000);
    set(kMemoryBusWidth, 8192);
    set(kL2CacheSize, 4 << 20);
  });
}

// Any other attribute is 0, which for most means that the device lacks a feature.
AMD_EXPORT int hipDeviceGetAttribute(int* value, int attribute, int ordinal) {
  return Api(__func__, [&](Lock&) {
    const Architecture gpu = ClaimedBy(ordinal);
    const int lds = gpu.lds_bytes();
    std::map<int, int> values = {{kAttributeMaxGridDimX, kLargestGrid[0]},
                                 {kAttributeMaxGridDimY, kLargestGrid[1]},
                                 {kAttributeMaxGridDimZ, kLargestGrid[2]},
                                 {kAttributeMaxThreadsPerMultiProcessor, kThreadsPerUnit},
                                 {kAttributeMultiprocessorCount, ComputeUnits()},
                                 {kAttributeMaxRegistersPerBlock, kRegistersPerUnit},
                                 {kAttributeMaxRegistersPerMultiprocessor, kRegistersPerUnit},
                                 {kAttributeMaxSharedMemoryPerBlock, lds},
                                 {kAttributeSharedMemPerBlockOptin, lds},
                                 {kAttributeMaxSharedMemoryPerMultiprocessor, lds},
                                 {kAttributeWarpSize, gpu.lanes()}};
    *value = values[attribute];
  });
}

}  // namespace amd
