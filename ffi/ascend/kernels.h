// The Ascend back end's entry points. An op has a target if it has an overload of Run.
#pragma once

#include "core/facts.h"
#include "ops/all.h"

namespace jax_devops::ascend {

template <class Op>
void Run(const Op&) = delete;

inline Facts Describe() { return {}; }

}  // namespace jax_devops::ascend
