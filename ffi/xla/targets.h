#pragma once

#include <string>
#include <vector>

#include "core/call.h"
#include "core/plans.h"

namespace jax_devops::xla {

// Registered as jax_devops_<backend>_<op>.
struct Target {
  std::string backend;
  std::string op;
  void* handler;  // An XLA_FFI_Handler.
  // Checks a call that has no data and no workspace, for dry runs on a GPU's ordinal or kNoDevice.
  PlannedCall (*bind)(Call& call, int device);
};

// One for each op that a back end has a kernel for.
std::vector<Target> Targets();

}  // namespace jax_devops::xla
