#include "cpu/parallel.h"

#ifdef __linux__
#include <sched.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <vector>

namespace jax_devops::cpu {
namespace {

// Queuing a helper costs the caller a few microseconds, and XLA's workers spin for a while between
// ops. One that has gone to sleep comes too late, and the caller does its share.
constexpr double kNanosecondsPerThread = 7000;
// The last items usually end sooner than a sleeping caller would wake.
constexpr std::chrono::microseconds kSpinTime{200};

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A number that tells cores apart, or failing that threads.
unsigned Whereabouts() {
#ifdef __linux__
  if (const int core = sched_getcpu(); core >= 0) return core;
#endif
  static std::atomic<unsigned> threads = 0;
  thread_local const unsigned thread = threads++;
  return thread;
}

// Neighbouring items, with a cache line to themselves.
struct alignas(64) ItemRange {
  std::atomic<int64_t> next;
  int64_t end;

  // Returns `end` or more if none is left.
  int64_t Claim() {
    const int64_t seen = next.load(std::memory_order_relaxed);
    return seen < end ? next.fetch_add(1, std::memory_order_relaxed) : seen;
  }
};

// Shared with the queued tasks, which may start long after the caller has returned. They then find
// no item left, and never touch `context_`.
class Job {
 public:
  Job(int64_t count, int64_t threads, void (*body)(const void*, int64_t), const void* context)
      : body_(body), context_(context), ranges_(threads), unfinished_(count) {
    for (int64_t i = 0; i < threads; ++i) {
      ranges_[i].next.store(count * i / threads, std::memory_order_relaxed);
      ranges_[i].end = count * (i + 1) / threads;
    }
  }

  // A core starts on the same share in every call, so it tends to find in its own cache what the
  // last op left there. Then it helps with the others.
  void Work() noexcept {
    int64_t finished = 0;
    const size_t home = Whereabouts();
    for (size_t i = 0; i < ranges_.size(); ++i) {
      ItemRange& range = ranges_[(home + i) % ranges_.size()];
      for (int64_t item; (item = range.Claim()) < range.end; ++finished) Run(item);
    }
    if (finished > 0 && unfinished_.fetch_sub(finished) == finished) {
      const std::lock_guard lock(mutex_);
      all_finished_.notify_one();
    }
  }

  void Wait() {
    const auto done = [this] { return unfinished_.load() == 0; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!done() && std::chrono::steady_clock::now() < deadline) Pause();
    if (!done()) {
      std::unique_lock lock(mutex_);
      all_finished_.wait(lock, done);
    }
    if (const std::exception_ptr error = std::move(error_)) std::rethrow_exception(error);
  }

 private:
  void Run(int64_t item) noexcept {
    if (failed_.load(std::memory_order_relaxed)) return;
    try {
      body_(context_, item);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void (*const body_)(const void*, int64_t);
  const void* const context_;
  std::vector<ItemRange> ranges_;
  std::atomic<int64_t> unfinished_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

using JobHandle = std::shared_ptr<Job>;

void RunWorker(void* handle) {
  const std::unique_ptr<JobHandle> owned(static_cast<JobHandle*>(handle));
  (*owned)->Work();
}

// A task that cannot be queued is no error: the threads that do run take its share.
bool ScheduleWorker(const Pool& pool, const JobHandle& job) noexcept {
  try {
    auto handle = std::make_unique<JobHandle>(job);
    pool.schedule(pool.handle, RunWorker, handle.get());
    handle.release();
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace

int UsefulThreads(const Pool& pool, double nanoseconds) {
  return static_cast<int>(std::clamp<double>(nanoseconds / kNanosecondsPerThread, 1, pool.threads));
}

void RunItems(const Pool& pool, int threads, int64_t count, void (*body)(const void*, int64_t),
              const void* context) {
  const int64_t helpers = std::min<int64_t>(threads, count) - 1;
  if (helpers <= 0) {
    for (int64_t item = 0; item < count; ++item) body(context, item);
    return;
  }
  const auto job = std::make_shared<Job>(count, helpers + 1, body, context);
  for (int64_t i = 0; i < helpers; ++i) {
    if (!ScheduleWorker(pool, job)) break;
  }
  job->Work();
  job->Wait();
}

}  // namespace jax_devops::cpu
