#pragma once

#include <map>
#include <string>

namespace jax_devops {

// What a back end tells Python about this build and this machine.
using Facts = std::map<std::string, std::string>;

}  // namespace jax_devops
