#include "device/machine.h"

#include <mutex>

namespace npu {
namespace {

// Enough for any test that reads the log, and a bound for those that never do.
constexpr size_t kMaxLoggedCalls = 100'000;

// Counts the call, and says whether it is the one to fail.
bool IsFaulted(const char* name) {
  Machine& machine = TheMachine();
  if (machine.calls.size() < kMaxLoggedCalls) machine.calls.emplace_back(name);
  return machine.calls_until_fault > 0 && --machine.calls_until_fault == 0;
}

}  // namespace

Machine& TheMachine() {
  static Machine* const machine = new Machine;
  return *machine;
}

Context*& CurrentContext() {
  thread_local Context* context = nullptr;
  return context;
}

std::string& RecentMessage() {
  thread_local std::string message;
  return message;
}

void Expect(bool holds, int status, const char* message) {
  if (!holds) throw Failure{status, message};
}

void Demand(bool holds, const char* message, int status) {
  if (!holds) TheMachine().misuses.emplace_back(message);
  Expect(holds, status, message);
}

int Enter(const char* name, const std::function<void()>& body, Kind kind) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  try {
    const bool faulted = kind != Kind::kControl && IsFaulted(name);
    if (!faulted || kind == Kind::kReleases) body();
    Expect(!faulted, kDriverError, "injected fault");
    return kOk;
  } catch (const Failure& failure) {
    // As in CANN, messages pile up until they are read.
    RecentMessage() += std::string("[") + name + "] " + failure.message;
    return failure.status;
  }
}

void Register(const void* handle, const char* kind) { TheMachine().live[handle] = kind; }

void DemandLive(const void* handle, const char* kind) {
  const auto found = TheMachine().live.find(handle);
  if (found != TheMachine().live.end() && found->second == kind) return;
  Demand(false, (std::string("not a live ") + kind).c_str());
}

void Unregister(const void* handle, const char* kind) {
  DemandLive(handle, kind);
  TheMachine().live.erase(handle);
}

Context& ExpectContext() {
  Expect(CurrentContext(), kContextNull, "this thread has no context");
  return *CurrentContext();
}

Stream& ExpectStream(void* handle) {
  DemandLive(handle, "stream");
  Stream& stream = *static_cast<Stream*>(handle);
  Demand(stream.context == CurrentContext(), "the stream is not of this thread's context",
         kStreamContext);
  return stream;
}

}  // namespace npu
