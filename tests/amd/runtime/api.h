// What the functions of HIP's API share. Work runs at once, on the calling thread, unless its
// stream is being captured. A function may leave out trailing parameters that it does not read.
#pragma once

#include "machine/fault.h"
#include "runtime/state.h"

namespace amd {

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
  kCaptureUnsupported = 900,
};

struct Refusal {
  int status;
  std::string why;
};

template <class... Parts>
void Require(bool condition, Status status, const Parts&... why) {
  if (!condition) throw Refusal{status, Join(why...)};
}

inline thread_local Refusal last_refusal;
inline thread_local int current_device = 0;

using Lock = std::unique_lock<std::mutex>;

// Runs `body` under the state's lock, and turns what it throws into a status.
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

inline const Device& DeviceAt(int ordinal) {
  Require(ordinal >= 0 && ordinal < std::ssize(state.devices), kInvalidDevice, ordinal);
  return state.devices[ordinal];
}

// Of each device.
inline constexpr size_t kMemoryBytes = size_t{4} << 30;

void* Allocate(size_t size, int device);
void Free(void* data);

// For calls that allocate or wait, which a capturing thread may only make in relaxed mode.
void RequireNoCapture();
// Runs `work`, for which it gives up the lock, or adds it to the stream's capture.
void Queue(Stream* stream, Work work, Lock& lock);

// hipMemsetParams
struct FillParams {
  char* to;
  u32 element_bytes;
  size_t height;
  size_t pitch;
  u32 value;
  size_t width;  // In elements.
};

// hipKernelNodeParams
struct KernelParams {
  Dim3 block;
  void** extra;
  const struct Function* function;
  Dim3 grid;
  void** arguments;
  u32 dynamic_lds;
};

Work CopyWork(void* to, const void* from, size_t bytes);
Work FillWork(const FillParams& params);
// Copies the arguments now, as HIP does.
Work KernelWork(const KernelParams& params);

}  // namespace amd
