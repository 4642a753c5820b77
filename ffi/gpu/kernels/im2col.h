#pragma once

#include "gpu/grid.h"
#include "ops/window.h"

namespace jax_devops::gpu {

inline constexpr int kColumnsThreads = 256;

// Where planes are not aligned for wide stores, a thread's positions lie `packs` apart. That keeps
// this many loads in flight, while neighbouring threads still store neighbouring elements.
inline constexpr int kApartPositions = 8;

// A plane is one channel of one image. A thread takes one pack of output positions in one plane,
// through a run of `taps` taps.
struct Im2colParams {
  Grid grid;
  const void* x;
  void* columns;
  ops::Window window;
  int64_t threads, taps;
  int64_t rows_apart, columns_apart;  // `packs`, in whole rows of the output and the rest.
  WideDivisor packs, tap_runs, output_width, kernel_width;
};

// A thread of col2im sums one pixel of this many planes, which share its index arithmetic and keep
// that many loads in flight.
inline constexpr int kCol2imPlanes = 8;

struct Col2imParams {
  // The taps that meet a pixel lie `tap_step` apart, and their outputs `output_step`.
  struct Axis : ops::WindowAxis {
    int64_t tap_step, output_step;
    int64_t first_tap_factor;            // The inverse of output_step, modulo tap_step.
    WideDivisor by_common, by_tap_step;  // `common` is the gcd of stride and dilation.
  };
  Grid grid;
  const void* columns;
  void* x;
  int64_t threads, planes;
  Axis h, w;
  WideDivisor height, width;
};

}  // namespace jax_devops::gpu
