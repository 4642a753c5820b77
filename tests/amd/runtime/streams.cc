// HIP's functions for streams and events. Queued work has already run, so nothing has to wait.
#include <chrono>
#include <utility>

#include "runtime/api.h"

namespace amd {
namespace {

constexpr int kRelaxedCapture = 2;  // hipStreamCaptureMode

thread_local int capture_mode = 0;
thread_local int captures = 0;

using Event = std::chrono::steady_clock::time_point;

}  // namespace

void RequireNoCapture() {
  Require(!captures || capture_mode == kRelaxedCapture, kCaptureUnsupported);
}

void Queue(Stream* stream, Work work, Lock& lock) {
  if (stream && stream->capture) return stream->capture->push_back(std::move(work));
  lock.unlock();
  work.run();
}

AMD_EXPORT int hipDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return Api(__func__, [&](Lock&) { *least = 1, *greatest = -1; });
}

AMD_EXPORT int hipStreamCreateWithFlags(Stream** stream) {
  return Api(__func__, [&](Lock&) { *stream = new Stream{current_device}; });
}

AMD_EXPORT int hipStreamCreateWithPriority(Stream** stream) {
  return hipStreamCreateWithFlags(stream);
}

AMD_EXPORT int hipStreamDestroy(Stream* stream) {
  return Api(__func__, [&](Lock&) { delete stream; });
}

AMD_EXPORT int hipStreamGetFlags(Stream*, u32* flags) {
  return Api(__func__, [&](Lock&) { *flags = 0; });
}

AMD_EXPORT int hipStreamGetPriority(Stream*, int* priority) {
  return Api(__func__, [&](Lock&) { *priority = 0; });
}

AMD_EXPORT int hipDeviceSynchronize() {
  return Api(__func__, [&](Lock&) { RequireNoCapture(); });
}

AMD_EXPORT int hipStreamSynchronize(Stream* stream) {
  return Api(__func__, [&](Lock&) { Require(!stream || !stream->capture, kCaptureUnsupported); });
}

AMD_EXPORT int hipStreamQuery(Stream* stream) { return hipStreamSynchronize(stream); }
AMD_EXPORT int hipStreamWaitEvent() { return 0; }

AMD_EXPORT int hipLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  return Api(__func__, [&](Lock& lock) { Queue(stream, {[=] { function(data); }}, lock); });
}

AMD_EXPORT int hipEventCreateWithFlags(Event** event) {
  return Api(__func__, [&](Lock&) { *event = new Event; });
}

AMD_EXPORT int hipEventDestroy(Event* event) {
  return Api(__func__, [&](Lock&) { delete event; });
}

AMD_EXPORT int hipEventRecord(Event* event) {
  return Api(__func__, [&](Lock&) { *event = Event::clock::now(); });
}

AMD_EXPORT int hipEventQuery() { return 0; }
AMD_EXPORT int hipEventSynchronize() { return 0; }

AMD_EXPORT int hipEventElapsedTime(float* milliseconds, Event* start, Event* stop) {
  return Api(__func__, [&](Lock&) {
    *milliseconds = std::chrono::duration<float, std::milli>(*stop - *start).count();
  });
}

AMD_EXPORT int hipThreadExchangeStreamCaptureMode(int* mode) {
  return Api(__func__, [&](Lock&) { std::swap(*mode, capture_mode); });
}

AMD_EXPORT int hipStreamBeginCapture(Stream* stream) {
  return Api(__func__, [&](Lock&) {
    ++captures;
    stream->capture = new Graph;
  });
}

AMD_EXPORT int hipStreamEndCapture(Stream* stream, Graph** graph) {
  return Api(__func__, [&](Lock&) {
    --captures;
    *graph = std::exchange(stream->capture, nullptr);
    state.Note("capture ", (*graph)->size());
  });
}

}  // namespace amd
