#pragma once

#include <string>
#include <vector>

namespace jax_devops::xla {

// Registered as jax_devops_<backend>_<op>.
struct Target {
  std::string backend;
  std::string op;
  void* handler;  // An XLA_FFI_Handler.
};

// One for each op that a back end has a kernel for.
std::vector<Target> Targets();

}  // namespace jax_devops::xla
