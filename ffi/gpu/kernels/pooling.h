#pragma once

#include "gpu/grid.h"
#include "ops/window.h"

namespace jax_devops::gpu {

inline constexpr int kPoolThreads = 256;

// Where channels do not come in aligned packs, a thread takes one pixel of this many planes, which
// share its index arithmetic and keep that many loads in flight.
inline constexpr int kPoolPlanes = 4;

// Both arrays are [planes, D, H, W, channels]. A bundle is the elements of `to` that share their
// taps and a thread: a pack of channels, or kPoolPlanes planes.
struct PoolParams {
  struct Axis {
    int64_t input, output;
    int32_t kernel, pad;  // AsPlanes keeps both below 2^31.
    WideDivisor stride;
    WideDivisor targets;  // The size of `to`.
    int32_t split_bits;   // 2^split_bits threads share the taps of one window along this axis.
  };
  Grid grid;
  const void* from;
  void* to;
  int32_t* argmax;  // Has the shape of y. The maximum leaves it out if it is null.
  int64_t bundles, planes, channels;
  WideDivisor packs;  // In one pixel.
  Axis d, h, w;
  // A thread's index has its part of the window in the bits from this one on.
  int32_t first_split_bit;
  bool count_padding;
};

}  // namespace jax_devops::gpu
