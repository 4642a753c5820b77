// Where CANN's libraries may be, by the rules that CANN itself follows.
#pragma once

#include <string>
#include <vector>

namespace jax_devops::ascend {

// The paths to try for a library that has had these names, best first.
std::vector<std::string> InstalledPaths(const std::vector<std::string>& names);

// The custom operator libraries that exist, highest priority first.
std::vector<std::string> CustomPaths();

}  // namespace jax_devops::ascend
