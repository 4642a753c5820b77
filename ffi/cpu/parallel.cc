#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

namespace jax_devops::cpu {
namespace {

// Waking a worker costs the caller a few microseconds, and the worker starts tens later.
constexpr double kNanosecondsPerThread = 25'000;
// The last items usually end sooner than a sleeping caller would wake.
constexpr std::chrono::microseconds kSpinTime{200};

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Shared with the queued tasks, which may start long after the caller has returned. They then find
// no item left, and never touch `context_`.
class Job {
 public:
  Job(int64_t count, void (*body)(const void*, int64_t), const void* context)
      : count_(count), body_(body), context_(context), unfinished_(count) {}

  bool HasItems() const { return next_.load(std::memory_order_relaxed) < count_; }

  void Work() noexcept {
    int64_t finished = 0;
    for (int64_t item; (item = next_.fetch_add(1, std::memory_order_relaxed)) < count_;) {
      ++finished;
      if (failed_.load(std::memory_order_relaxed)) continue;
      try {
        body_(context_, item);
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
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
  const int64_t count_;
  void (*const body_)(const void*, int64_t);
  const void* const context_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> unfinished_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

using Ticket = std::shared_ptr<Job>;

void Help(void* ticket) {
  const std::unique_ptr<Ticket> owned(static_cast<Ticket*>(ticket));
  (*owned)->Work();
}

// A task that cannot be queued is no error: the threads that do run take its share.
bool Recruit(const Pool& pool, const Ticket& job) noexcept {
  try {
    auto ticket = std::make_unique<Ticket>(job);
    pool.schedule(pool.handle, Help, ticket.get());
    ticket.release();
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
  const auto job = std::make_shared<Job>(count, body, context);
  for (int64_t i = 0; i < helpers && job->HasItems(); ++i) {
    if (!Recruit(pool, job)) break;
  }
  job->Work();
  job->Wait();
}

}  // namespace jax_devops::cpu
