#pragma once

#include <stdint.h>

namespace jax_devops {

enum class Vendor { kHip, kCuda };

// Where a GPU call runs.
struct Stream {
  Vendor vendor;
  void* handle;  // XLA's hipStream_t or CUstream.
  int device;
  // Uninitialized device memory: the last result of every GPU target. A launcher must be right
  // for any size, 0 too, and may be faster with more.
  void* workspace;
  int64_t workspace_bytes;
};

}  // namespace jax_devops
