// What the stand-in's three faces share: HIP's API, the FFI trampolines and the tests' controls.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "machine/dispatch.h"

#define AMD_EXPORT extern "C" [[gnu::visibility("default")]]

namespace amd {

// Each device has one stream, whose handle is the device's address.
struct Device {
  int ordinal;
  Architecture architecture;
  bool listed;  // Unlisted ones come last, and serve only the tests that ask for them.
};

// A code object on disk, which is parsed when it is first loaded.
struct CodeObject {
  std::string stem;
  std::string image;
  std::unique_ptr<Module> parsed;

  const Module& module() {
    if (!parsed) parsed = std::make_unique<Module>(stem, image);
    return *parsed;
  }
};

enum class Mode { kRun, kRecord, kProfile, kRecordOnly };

struct State {
  std::mutex mutex;
  std::deque<Device> devices;
  std::deque<CodeObject> code_objects;
  int selected = 0;                     // The device that XLA is said to have chosen.
  std::string pose;                     // If not empty, the architecture that all devices claim.
  std::map<std::string, int> failures;  // The status that a function's next call returns.
  Mode mode = Mode::kRun;
  std::vector<std::string> records;  // Of launches, as JSON.
};

// Never destroyed, since XLA's threads may outlive static objects.
inline State& state = *new State;

// The buffers of the call that this thread is making.
inline thread_local std::vector<Region> call_buffers;

std::string ToJson(const Launch& launch, int device);

}  // namespace amd
