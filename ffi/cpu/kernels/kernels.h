// Everything in this folder is compiled once per instruction set, inside the namespace
// JAX_DEVOPS_ISA. An op has a CPU target if it has an overload of Run.
#pragma once

#include "core/pool.h"
#include "ops/all.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

template <class Op>
void Run(const Op&, const Pool&) = delete;

// Products.

// Attention.

// Ops that memory bandwidth bounds.

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
