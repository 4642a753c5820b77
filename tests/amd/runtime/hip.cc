// The part of HIP's API that the library calls. A launch runs at once, on the calling thread.
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "machine/text.h"
#include "runtime/state.h"

namespace amd {
namespace {

// hipError_t
enum Status {
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailure = 719,
};

const char* Describe(int status) {
  switch (status) {
    case 0:
      return "no error";
    case kInvalidValue:
      return "invalid argument";
    case kOutOfMemory:
      return "out of memory";
    case kNoDevice:
      return "no ROCm-capable device is detected";
    case kInvalidDevice:
      return "invalid device ordinal";
    case kInvalidImage:
      return "device kernel image is invalid";
    case kNoBinaryForGpu:
      return "no kernel image is available for execution on the device";
    case kInvalidHandle:
      return "invalid resource handle";
    case kNotFound:
      return "named symbol not found";
    case kLaunchFailure:
      return "unspecified launch failure";
    default:
      return "unknown error";
  }
}

struct Refusal {
  int status;
  std::string why;
};

template <class... Parts>
void Require(bool condition, Status status, const Parts&... why) {
  if (!condition) throw Refusal{status, Join(why...)};
}

thread_local Refusal last_refusal;
thread_local int current_device = 0;
thread_local int capture_mode = 0;

using Lock = std::unique_lock<std::mutex>;

template <class Body>
int Api(const char* name, Body body) {
  try {
    Lock lock(state.mutex);
    if (const auto failure = state.failures.extract(name)) throw Refusal{failure.mapped(), ""};
    body(lock);
    return 0;
  } catch (const Refusal& refusal) {
    last_refusal = refusal;
  } catch (const std::exception& fault) {
    last_refusal = {kLaunchFailure, fault.what()};
  }
  return last_refusal.status;
}

const Device& DeviceAt(int ordinal) {
  Require(ordinal >= 0 && ordinal < std::ssize(state.devices), kInvalidDevice, ordinal);
  return state.devices[ordinal];
}

// What module and function handles point to. Both belong to one device.
struct Function {
  const Device* device;
  const Kernel* kernel;
};
struct LoadedModule {
  const Device* device;
  const Module* module;
  std::deque<Function> functions = {};
};
auto& loaded_modules = *new std::deque<LoadedModule>;

const Module& Identify(const void* image) {
  for (CodeObject& known : state.code_objects) {
    // Equal headers imply equal sizes, so only then is it safe to read on.
    if (std::memcmp(image, known.image.data(), sizeof(Elf64_Ehdr)) == 0 &&
        std::memcmp(image, known.image.data(), known.image.size()) == 0) {
      return known.module();
    }
  }
  throw Refusal{kInvalidImage, "it is none of the build directory's code objects; rebuild"};
}

void CheckLimits(const Launch& launch) {
  constexpr u32 kMaxThreads = 1024, kMaxGridYZ = 65535;
  const Kernel& kernel = *launch.kernel;
  u64 threads = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const u64 grid = launch.grid[axis], block = launch.block[axis];
    Require(grid > 0 && block > 0, kInvalidValue, kernel.name, " has an empty grid or block");
    Require(block <= kMaxThreads && grid * block <= UINT32_MAX &&
                grid <= (axis ? kMaxGridYZ : INT32_MAX),
            kInvalidValue, kernel.name, " has ", grid, " blocks of ", block, " on axis ", axis);
    threads *= block;
  }
  Require(threads <= kernel.max_workgroup_size, kLaunchFailure, kernel.name, " has ", threads,
          " threads in a block, but was compiled for ", kernel.max_workgroup_size);
  const u64 lds = u64{launch.dynamic_lds} + kernel.Directive("group_segment_fixed_size");
  Require(lds <= kernel.module->architecture.lds_bytes(), kInvalidValue, kernel.name, " wants ",
          lds, " bytes of LDS, more than there are");
}

std::vector<u8> LayOut(const Kernel& kernel, void** values) {
  std::vector<u8> bytes;
  for (const Argument& argument : kernel.arguments) {
    if (argument.hidden()) continue;
    Require(values, kInvalidValue, kernel.name, " got no arguments");
    bytes.resize(argument.offset + argument.size);
    std::memcpy(&bytes[argument.offset], *values++, argument.size);
  }
  return bytes;
}

// Launchers choose tiles by how full the GPU gets. With few units, small problems reach them all.
int ComputeUnits() {
  const char* count = std::getenv("AMD_EMULATOR_COMPUTE_UNITS");
  return count ? ParseInteger(count) : 4;
}

}  // namespace

// Adds what the emulator knows to HIP's own words.
AMD_EXPORT const char* hipGetErrorString(int status) {
  thread_local std::string text;
  text = Describe(status);
  if (status == last_refusal.status && !last_refusal.why.empty()) text += ": " + last_refusal.why;
  return text.c_str();
}

AMD_EXPORT int hipRuntimeGetVersion(int* version) {
  return Api(__func__, [&](Lock&) { *version = 70000000; });
}

AMD_EXPORT int hipGetDeviceCount(int* count) {
  return Api(__func__, [&](Lock&) {
    *count = std::ranges::count(state.devices, true, &Device::listed);
    Require(*count > 0, kNoDevice);
  });
}

AMD_EXPORT int hipGetDevice(int* ordinal) {
  return Api(__func__, [&](Lock&) { *ordinal = current_device; });
}

AMD_EXPORT int hipSetDevice(int ordinal) {
  return Api(__func__, [&](Lock&) { current_device = DeviceAt(ordinal).ordinal; });
}

AMD_EXPORT int hipThreadExchangeStreamCaptureMode(int* mode) {
  return Api(__func__, [&](Lock&) { std::swap(*mode, capture_mode); });
}

AMD_EXPORT int hipGetDevicePropertiesR0600(char* properties, int ordinal) {
  // The layout of hipDeviceProp_tR0600.
  constexpr int kSize = 1472, kSharedMemPerBlock = 296, kWarpSize = 308;
  constexpr int kMultiProcessorCount = 388, kGcnArchName = 1160, kNameSize = 256;
  return Api(__func__, [&](Lock&) {
    Architecture architecture = DeviceAt(ordinal).architecture;
    if (!state.pose.empty()) architecture.name = state.pose;
    const auto set = [&](int offset, auto value) {
      std::memcpy(properties + offset, &value, sizeof(value));
    };
    std::memset(properties, 0, kSize);
    std::snprintf(properties, kNameSize, "Emulated %s", architecture.name.c_str());
    std::snprintf(properties + kGcnArchName, kNameSize, "%s%s", architecture.name.c_str(),
                  architecture.generation() == 9 ? ":sramecc+:xnack-" : "");
    set(kSharedMemPerBlock, size_t{architecture.lds_bytes()});
    set(kWarpSize, architecture.lanes());
    set(kMultiProcessorCount, ComputeUnits());
  });
}

AMD_EXPORT int hipModuleLoadData(void** handle, const void* image) {
  return Api(__func__, [&](Lock&) {
    const Device& device = DeviceAt(current_device);
    const Module& module = Identify(image);
    Require(module.architecture.name == device.architecture.name, kNoBinaryForGpu, module.path,
            " is not for ", device.architecture.name);
    *handle = &loaded_modules.emplace_back(LoadedModule{&device, &module});
  });
}

AMD_EXPORT int hipModuleGetFunction(void** handle, void* module, const char* name) {
  return Api(__func__, [&](Lock&) {
    Require(module, kInvalidHandle);
    auto& loaded = *static_cast<LoadedModule*>(module);
    const auto found = loaded.module->kernels.find(name);
    Require(found != loaded.module->kernels.end(), kNotFound, name, " is not in ",
            loaded.module->path);
    *handle = &loaded.functions.emplace_back(Function{loaded.device, &found->second});
  });
}

AMD_EXPORT int hipModuleLaunchKernel(void* handle, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                                     u32 block_y, u32 block_z, u32 dynamic_lds, void* stream,
                                     void** arguments, void** extra) {
  return Api(__func__, [&](Lock& lock) {
    Require(handle, kInvalidHandle);
    const auto [device, kernel] = *static_cast<const Function*>(handle);
    Require(device->ordinal == current_device, kInvalidDevice, kernel->name,
            " was loaded on device ", device->ordinal, ", but device ", current_device,
            " is current");
    Require(stream == device, kInvalidHandle, kernel->name, " is not on its device's stream");
    Require(!extra, kInvalidValue, "arguments in `extra` are not modelled");
    Launch launch = {kernel,      {grid_x, grid_y, grid_z},   {block_x, block_y, block_z},
                     dynamic_lds, LayOut(*kernel, arguments), {}};
    CheckLimits(launch);
    const Mode mode = state.mode;
    lock.unlock();
    if (mode == Mode::kProfile) launch.counters.resize(kernel->program().size());
    if (mode != Mode::kRecordOnly) Dispatch(launch, call_buffers);
    lock.lock();
    if (mode != Mode::kRun) state.records.push_back(ToJson(launch, device->ordinal));
  });
}

}  // namespace amd
