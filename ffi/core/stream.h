#pragma once

#include <stdint.h>

#include "core/planner.h"

namespace jax_devops {

enum class Vendor { kHip, kCuda };

// The device of a dry run for another machine: a typical one of its vendor.
inline constexpr int kNoDevice = -1;

// Where a GPU call runs.
struct Stream {
  Vendor vendor;
  void* handle;  // XLA's hipStream_t or CUstream.
  int device;
  // Uninitialized device memory: the last result of every GPU target. A launcher must be right
  // for any size, 0 too, and may be faster with more.
  void* workspace;
  int64_t workspace_bytes;
  Planner planner = {};  // In its dry runs, Launch does nothing.
};

}  // namespace jax_devops
