// The one way in which kernels use threads. Kernels call it through kernels/tasks.h.
#pragma once

#include <cstdint>

#include "core/pool.h"

namespace jax_devops::cpu {

// How many threads, the caller included, pay off for work that takes one core `nanoseconds`.
int UsefulThreads(const Pool& pool, double nanoseconds);

// Calls body(context, item) once for each item in [0, count), on up to `threads` threads. The items
// are cut into one run per thread, each claimed in increasing order by whoever is free. The caller
// works too and waits only for items that have begun, never for a queued task, so this returns even
// if no worker is ever free. After an exception the remaining items are skipped, and the first
// exception is rethrown here.
void RunItems(const Pool& pool, int threads, int64_t count, void (*body)(const void*, int64_t),
              const void* context);

}  // namespace jax_devops::cpu
