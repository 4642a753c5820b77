#include "ascend/cann/device.h"

#include <atomic>
#include <charconv>
#include <cstdlib>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "ascend/cann/library.h"
#include "core/error.h"

namespace jax_devops::ascend {
namespace {

struct Device {
  acl::Context context = nullptr;
  std::vector<std::unique_ptr<Lane>> idle;
};

struct Devices {
  std::mutex mutex;
  std::map<int, Device> by_index;
};

// Never destroyed: CANN may be gone by the time destructors run, and frees everything at exit.
Devices& AllDevices() {
  static Devices* const devices = new Devices;
  return *devices;
}

std::atomic<int> selected_device = -1;

void RequireDevice(int index, std::string_view source) {
  const int count = DeviceCount();
  Require(index >= 0 && index < count, source, " must be a number from 0 to ", count - 1);
}

int DeviceFromEnvironment() {
  const char* variable = std::getenv("JAX_DEVOPS_ASCEND_DEVICE");
  const std::string_view text = variable && *variable ? variable : "0";
  int index = -1;
  if (std::from_chars(text.begin(), text.end(), index).ptr != text.end()) index = -1;
  RequireDevice(index, Message("JAX_DEVOPS_ASCEND_DEVICE is '", text, "', but"));
  return index;
}

// Frees all the memory on the lane's device that no running call needs.
void MakeRoom(Lane& lane) {
  Check(Cann::Get().aclrtSynchronizeStream(lane.stream), "aclrtSynchronizeStream");
  lane.memory.Clear();
  lane.pinned.Clear();
  Devices& devices = AllDevices();
  const std::lock_guard lock(devices.mutex);
  devices.by_index[lane.device].idle.clear();
}

// A stream keeps the overflow mode that its device had when it was made. Another framework in the
// process may have chosen saturation, and gets it back.
acl::Stream CreateStream() {
  const Cann& cann = Cann::Get();
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  using enum acl::OverflowMode;
  acl::OverflowMode mode = kInfNan;
  if (!IsFirstSeries()) Check(cann.aclrtGetDeviceSatMode(&mode), "aclrtGetDeviceSatMode");
  if (mode == kSaturate) Check(cann.aclrtSetDeviceSatMode(kInfNan), "aclrtSetDeviceSatMode");
  acl::Stream stream = nullptr;
  const acl::Status created = cann.aclrtCreateStream(&stream);
  const acl::Status restored = mode == kSaturate ? cann.aclrtSetDeviceSatMode(mode) : acl::kSuccess;
  Check(created, "aclrtCreateStream");
  if (restored != acl::kSuccess) cann.aclrtDestroyStream(stream);
  Check(restored, "aclrtSetDeviceSatMode");
  return stream;
}

}  // namespace

int DeviceCount() {
  uint32_t count = 0;
  Check(Cann::Get().aclrtGetDeviceCount(&count), "aclrtGetDeviceCount");
  if (count == 0) throw std::runtime_error("CANN is installed, but finds no NPU");
  return static_cast<int>(count);
}

std::string SocName() {
  const char* name = Cann::Get().aclrtGetSocName();
  CheckNotNull(name, "aclrtGetSocName");
  return name;
}

// The later ones, such as Ascend910B3 and Ascend910_9391, have another digit.
bool IsFirstSeries() {
  constexpr std::string_view kPrefix = "Ascend910";
  const std::string name = SocName();
  return name.starts_with(kPrefix) && name.find_first_of("0123456789", kPrefix.size()) == name.npos;
}

int SelectedDevice() {
  int unset = -1;
  if (selected_device == unset) {
    selected_device.compare_exchange_strong(unset, DeviceFromEnvironment());
  }
  return selected_device;
}

void SelectDevice(int index) {
  RequireDevice(index, Message("the device is ", index, ", but"));
  selected_device = index;
}

Lane::Lane(int index)
    : device(index),
      memory(MemoryPool::Kind::kDevice, [this] { MakeRoom(*this); }),
      pinned(MemoryPool::Kind::kPinnedHost, [this] { MakeRoom(*this); }) {
  stream = CreateStream();
}

Lane::~Lane() {
  const Cann& cann = Cann::Get();
  if (cann.aclrtDestroyStream(stream) != acl::kSuccess) cann.aclGetRecentErrMsg();
}

Lease::Lease() {
  const Cann& cann = Cann::Get();
  const int index = SelectedDevice();
  acl::Context current = nullptr;
  if (const acl::Status status = cann.aclrtGetCurrentContext(&current); status == acl::kNoContext) {
    cann.aclGetRecentErrMsg();
  } else {
    Check(status, "aclrtGetCurrentContext");
  }

  Devices& devices = AllDevices();
  std::unique_lock lock(devices.mutex);
  Device& device = devices.by_index[index];
  if (!device.context) {
    acl::Context context = nullptr;
    Check(cann.aclrtCreateContext(&context, index), "aclrtCreateContext");  // Binds it too.
    device.context = context;
  } else if (current != device.context) {
    Check(cann.aclrtSetCurrentContext(device.context), "aclrtSetCurrentContext");
  }
  if (current != device.context) binding_.previous = current;
  if (device.idle.empty()) {
    lock.unlock();
    lane_ = std::make_unique<Lane>(index);
  } else {
    lane_ = std::move(device.idle.back());
    device.idle.pop_back();
  }
}

void Lease::Return() {
  lane_->memory.Trim();
  lane_->pinned.Trim();
  {
    Devices& devices = AllDevices();
    const std::lock_guard lock(devices.mutex);
    devices.by_index[lane_->device].idle.push_back(std::move(lane_));
  }
  if (binding_.previous) {
    Check(Cann::Get().aclrtSetCurrentContext(binding_.previous), "aclrtSetCurrentContext");
    binding_.previous = nullptr;
  }
}

Lease::Binding::~Binding() {
  if (previous && Cann::Get().aclrtSetCurrentContext(previous) != acl::kSuccess) {
    Cann::Get().aclGetRecentErrMsg();
  }
}

}  // namespace jax_devops::ascend
