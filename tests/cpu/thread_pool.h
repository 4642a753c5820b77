// A stand-in for XLA's thread pool: fixed workers on one queue, which is drained on destruction.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "core/pool.h"

class ThreadPool {
 public:
  explicit ThreadPool(int workers) {
    for (int i = 0; i < workers; ++i) workers_.emplace_back([this] { Work(); });
  }

  ~ThreadPool() { Stop(); }

  void Stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    for (std::thread& worker : workers_) worker.join();
    workers_.clear();
    Work();
  }

  // Kernels share out their work for `threads`, however many workers there are.
  jax_devops::Pool Lend(int threads) {
    return {threads, this, [](void* self, void (*task)(void*), void* data) {
              static_cast<ThreadPool*>(self)->Schedule(task, data);
            }};
  }

  void Schedule(void (*task)(void*), void* data) {
    const std::lock_guard lock(mutex_);
    queue_.emplace_back(task, data);
    changed_.notify_one();
  }

 private:
  void Work() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
      if (queue_.empty()) return;
      const auto [task, data] = queue_.front();
      queue_.pop_front();
      lock.unlock();
      task(data);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<void (*)(void*), void*>> queue_;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};
