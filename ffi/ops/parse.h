#pragma once

#include "core/call.h"
#include "ops/all.h"

namespace jax_devops::ops {

// Takes an op's buffers and attributes from `call`, or throws InvalidArgument. Whatever passes
// lies within those buffers, so no back end checks sizes again.
#define JAX_DEVOPS_DECLARE(Op, name) void Parse(Call& call, Op& op);
JAX_DEVOPS_FOR_EACH_OP(JAX_DEVOPS_DECLARE)
#undef JAX_DEVOPS_DECLARE

}  // namespace jax_devops::ops
