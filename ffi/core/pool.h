#pragma once

namespace jax_devops {

// Borrowed worker threads, with no XLA type in sight. The calling thread may be one of them.
struct Pool {
  int threads = 1;
  void* handle = nullptr;
  // Queues task(data) and returns at once. Throws if it could not be queued.
  void (*schedule)(void* handle, void (*task)(void*), void* data) = nullptr;
};

}  // namespace jax_devops
