// The GPU back ends' entry points. An op has HIP and CUDA targets if some file in launchers/
// defines Run for its struct.
#pragma once

#include "core/facts.h"
#include "core/stream.h"
#include "ops/all.h"

namespace jax_devops::gpu {

template <class Op>
void Run(const Op&, const Stream&) = delete;

#include "gpu_launchers.inc"

// The keys are "built_for" and, as far as they are known, "library", "version", "error" and for
// each ordinal N "device N", "device N architecture" and "device N code", which is "" if none runs
// there.
Facts Describe(Vendor vendor);

}  // namespace jax_devops::gpu
