// What the stand-in's three faces share: HIP's API, the FFI trampolines and the tests' controls.
#pragma once

#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "machine/dispatch.h"
#include "machine/text.h"

#define AMD_EXPORT extern "C" [[gnu::visibility("default")]]

namespace amd {

// A launch, a copy or a graph's child. It runs without the state's lock.
struct Work {
  std::function<void()> run;
  size_t children = 0;
};

// Each node comes after those that it depends on. A node's handle is its address.
using Graph = std::deque<Work>;

struct Stream {
  int device;
  Graph* capture = nullptr;  // Where work goes in place of running.
};

struct Device {
  int ordinal;
  Architecture architecture;
  bool listed;    // Unlisted ones come last, and serve only the tests that ask for them.
  Stream stream;  // For callers that create none.
};

// A code object, whose assembly is parsed when it is first needed.
struct CodeObject {
  std::string stem;  // Of its assembly. Empty until that has been found.
  std::string image;
  std::unique_ptr<Module> parsed;
};

struct Allocation {
  u64 size;
  int device;  // kHost for pinned host memory.
};
inline constexpr int kHost = -1;

enum class Mode { kRun, kRecord, kProfile, kRecordOnly };

struct State {
  // AMD_EMULATOR_GPUS names the devices of a process that uses none of the controls.
  State() {
    const char* names = std::getenv("AMD_EMULATOR_GPUS");
    for (std::string_view rest = names ? names : ""; !rest.empty();) {
      AddDevice(std::string(TakeUntil(rest, ",")), true);
    }
  }

  Device& AddDevice(const std::string& architecture, bool listed) {
    const int ordinal = devices.size();
    return devices.emplace_back(Device{ordinal, {architecture}, listed, {ordinal}});
  }

  template <class... Parts>
  void Note(const Parts&... parts) {
    if (mode != Mode::kRun) events.push_back(Join(parts...));
  }

  std::mutex mutex;
  std::deque<Device> devices;
  std::deque<CodeObject> code_objects;
  std::map<char*, Allocation> allocations;
  int selected = 0;                     // The device that XLA is said to have chosen.
  std::string pose;                     // If not empty, the architecture that all devices claim.
  std::map<std::string, int> failures;  // The status that a function's next call returns.
  Mode mode = Mode::kRun;
  std::vector<std::string> records;  // Of launches, as JSON.
  std::vector<std::string> events;   // Loads, launches and what happens to graphs, in order.
};

// Never destroyed, since XLA's threads may outlive static objects.
inline State& state = *new State;

// The buffers of the call that this thread is making. Without any, kernels may touch all of their
// device's allocations.
inline thread_local std::vector<Region> call_buffers;
// Whether this thread is in the execute stage of a handler behind a trampoline.
inline thread_local bool executing = false;

std::string ToJson(const Launch& launch, int device);

}  // namespace amd
