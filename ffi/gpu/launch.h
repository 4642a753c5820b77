// The GPU back ends' entry points. An op has HIP and CUDA targets if it has an overload of Run.
#pragma once

#include "core/facts.h"
#include "core/stream.h"
#include "ops/all.h"

namespace jax_devops::gpu {

template <class Op>
void Run(const Op&, const Stream&) = delete;

inline Facts Describe(Vendor) { return {}; }

}  // namespace jax_devops::gpu
