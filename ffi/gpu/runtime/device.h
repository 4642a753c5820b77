// What launchers use: a device's properties, and launches by name.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "core/dtype.h"
#include "core/stream.h"
#include "gpu/family.h"
#include "gpu/grid.h"

namespace jax_devops::gpu {

struct Device {
  std::string name;
  std::string architecture;  // Such as gfx942 or sm_90.
  Family family;
  int wave_size;
  int compute_units;
  int shared_bytes;  // The most that one block may have.
};

const Device& DeviceOf(const Stream& stream);

struct Kernel {
  std::string_view module;  // The stem of its .hip file.
  std::string name;
};

struct LaunchShape {
  int64_t blocks;  // Any number; 0 launches nothing.
  int threads;
  int shared_bytes = 0;  // For DynamicShared.
};

// f16, bf16, f32, f64, i8, u8, c64 and so on, as in kernels' names.
std::string Suffix(Dtype dtype);

// The largest power of two, at most 16, that divides all these addresses and sizes in bytes.
int Alignment(std::initializer_list<const void*> addresses,
              std::initializer_list<int64_t> bytes = {});

// `grid` lies within `params`.
void Launch(const Stream& stream, const Kernel& kernel, LaunchShape shape, void* params,
            Grid& grid);

// Queues a kernel that takes `params` by value. Throws with the vendor's message if that fails.
template <class Params>
void Launch(const Stream& stream, const Kernel& kernel, LaunchShape shape, Params params) {
  static_assert(sizeof(Params) <= 4096 - 256, "the vendors' limit, less HIP's hidden arguments");
  Launch(stream, kernel, shape, &params, params.grid);
}

// Queues a kernel that sets `bytes` bytes to 0.
void Zero(const Stream& stream, void* data, int64_t bytes);

}  // namespace jax_devops::gpu
