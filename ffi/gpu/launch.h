// The GPU back ends' entry points. An op has HIP and CUDA targets if some file in launchers/
// defines Run for its struct.
#pragma once

#include <string_view>

#include "core/facts.h"
#include "core/stream.h"
#include "ops/all.h"

namespace jax_devops::gpu {

template <class Op>
void Run(const Op&, const Stream&) = delete;

#include "gpu_launchers.inc"

// Loads what the op's launcher may use. Loading can wait for the device, and so must not happen
// while a program executes: the device may be waiting, in a collective, for this very program.
void LoadModules(std::string_view op, const Stream& stream);

// The keys are "built_for" and, as far as they are known, "library", "version", "error" and for
// each ordinal N "device N", "device N architecture" and "device N code". That is "" if no code
// runs there, and then "device N error" says why.
Facts Describe(Vendor vendor);

}  // namespace jax_devops::gpu
