#include "gpu/runtime/device.h"

#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "gpu/images.h"
#include "gpu/launch.h"
#include "gpu/runtime/driver.h"

namespace jax_devops::gpu {
namespace {

const Driver& DriverOf(Vendor vendor) {
  return vendor == Vendor::kHip ? HipDriver() : CudaDriver();
}

int ComputeCapability(const std::string& architecture) {
  return std::atoi(architecture.c_str() + std::string_view("sm_").size());
}

// The embedded architecture that runs on a device, or "". AMD code runs on just its own, and PTX
// on any later one too.
std::string CodeFor(Vendor vendor, const std::string& architecture) {
  std::string best;
  for (const Image* image = kImages; image->data; ++image) {
    if (image->vendor != vendor) continue;
    if (image->architecture == architecture) return architecture;
    if (vendor == Vendor::kHip) continue;
    const int capability = ComputeCapability(image->architecture);
    if (capability <= ComputeCapability(architecture) &&
        (best.empty() || capability > ComputeCapability(best))) {
      best = image->architecture;
    }
  }
  return best;
}

// One device and what has been loaded on it. Each has its own lock, so that loading a module
// never holds up another device's launches.
class LoadedDevice {
 public:
  explicit LoadedDevice(const Stream& stream)
      : driver_(DriverOf(stream.vendor)), device_(driver_.Properties(stream.device)) {}

  const Device& device() const { return device_; }

  void* Find(const Stream& stream, const Kernel& kernel, int shared_bytes) {
    const std::lock_guard lock(mutex_);
    auto module = modules_.find(kernel.module);
    if (module == modules_.end()) {
      void* handle = driver_.LoadModule(stream, ImageOf(stream.vendor, kernel.module));
      module = modules_.emplace(kernel.module, Module{handle, {}}).first;
    }
    Function& function = module->second.functions[kernel.name];
    if (!function.handle) {
      function.handle = driver_.FindKernel(stream, module->second.handle, kernel.name.c_str());
    }
    if (shared_bytes > function.allowed_shared_bytes) {
      driver_.AllowShared(stream, function.handle, shared_bytes);
      function.allowed_shared_bytes = shared_bytes;
    }
    return function.handle;
  }

 private:
  struct Function {
    void* handle = nullptr;
    int allowed_shared_bytes = 0;
  };
  struct Module {
    void* handle;
    std::map<std::string, Function> functions;
  };

  const void* ImageOf(Vendor vendor, std::string_view module) const {
    const std::string code = CodeFor(vendor, device_.architecture);
    for (const Image* image = kImages; image->data; ++image) {
      if (image->architecture == code && image->module == module) return image->data;
    }
    const std::string option = vendor == Vendor::kHip ? "HIP" : "CUDA";
    throw std::runtime_error("this build has no " + std::string(module) + " kernels for " +
                             device_.architecture + "; build jax-devops with JAX_DEVOPS_" + option +
                             "_ARCHS=" + device_.architecture);
  }

  const Driver& driver_;
  const Device device_;
  std::mutex mutex_;
  std::map<std::string, Module, std::less<>> modules_;
};

LoadedDevice& Loaded(const Stream& stream) {
  // Never destroyed: XLA's threads may still launch while the process exits.
  static std::mutex mutex;
  static auto& devices = *new std::map<std::pair<Vendor, int>, LoadedDevice>;
  const std::lock_guard lock(mutex);
  return devices.try_emplace({stream.vendor, stream.device}, stream).first->second;
}

void Append(std::string& list, const std::string& item) {
  list += (list.empty() ? "" : ", ") + item;
}

}  // namespace

const Device& DeviceOf(const Stream& stream) {
  if (stream.device != kNoDevice) return Loaded(stream).device();
  static const Device amd{.name = "MI300X",
                          .architecture = "gfx942",
                          .family = Family::kCdna,
                          .wave_size = 64,
                          .compute_units = 304,
                          .shared_bytes = 64 << 10};
  static const Device nvidia{.name = "A100",
                             .architecture = "sm_80",
                             .family = Family::kNvidia,
                             .wave_size = 32,
                             .compute_units = 108,
                             .shared_bytes = 163 << 10};
  return stream.vendor == Vendor::kHip ? amd : nvidia;
}

std::string Suffix(Dtype dtype) {
  constexpr const char* kSuffixes[] = {"bool", "i8",  "i16",  "i32", "i64", "u8",  "u16", "u32",
                                       "u64",  "f16", "bf16", "f32", "f64", "c64", "c128"};
  return kSuffixes[static_cast<int>(dtype)];
}

int Alignment(std::initializer_list<const void*> addresses, std::initializer_list<int64_t> bytes) {
  uint64_t bits = 16;
  for (const void* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
  for (const int64_t size : bytes) bits |= size;
  return static_cast<int>(bits & -bits);
}

void Launch(const Stream& stream, const Kernel& kernel, LaunchShape shape, void* params,
            Grid& grid) {
  if (shape.blocks == 0 || stream.planner.dry_run) return;
  // HIP counts a launch's threads in 32 bits; CUDA allows 2^31 - 1 blocks.
  const int64_t most_blocks = INT32_MAX / shape.threads;
  try {
    void* handle = Loaded(stream).Find(stream, kernel, shape.shared_bytes);
    for (grid.first_block = 0; grid.first_block < shape.blocks; grid.first_block += most_blocks) {
      const int64_t blocks = Min(most_blocks, shape.blocks - grid.first_block);
      DriverOf(stream.vendor)
          .Launch(stream, handle, {blocks, shape.threads, shape.shared_bytes}, params);
    }
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("kernel " + kernel.name + ": " + error.what());
  }
}

Facts Describe(Vendor vendor) {
  Facts facts{{"built_for", ""}};
  std::string_view last;
  for (const Image* image = kImages; image->data; ++image) {
    if (image->vendor != vendor || image->architecture == last) continue;
    last = image->architecture;
    Append(facts["built_for"], image->architecture);
  }
  try {
    const Driver& driver = DriverOf(vendor);
    facts["library"] = driver.Path();
    const int count = driver.DeviceCount();
    facts["version"] = std::to_string(driver.Version());
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      const Device device = driver.Properties(ordinal);
      const std::string key = "device " + std::to_string(ordinal);
      facts[key] = device.name;
      facts[key + " architecture"] = device.architecture;
      facts[key + " code"] = CodeFor(vendor, device.architecture);
    }
  } catch (const std::runtime_error& error) {
    facts["error"] = error.what();
  }
  return facts;
}

}  // namespace jax_devops::gpu
