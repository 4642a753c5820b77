// Chooses at run time among the copies of the kernels, one per instruction set.
#pragma once

#include <string>
#include <vector>

#include "cpu/table.h"

namespace jax_devops::cpu {

// Those that were built and that this CPU runs, best first. The first is selected at the start.
std::vector<std::string> SupportedIsas();
std::string SelectedIsa();
// Throws InvalidArgument for one that is not supported.
void SelectIsa(const std::string& name);

const Table& SelectedTable();

template <class Op>
Kernel<Op> Selected() {
  return static_cast<const Entry<Op>&>(SelectedTable()).kernel;
}

}  // namespace jax_devops::cpu
