#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace jax_devops {

// The caller's mistake: XLA reports it as INVALID_ARGUMENT. std::bad_alloc becomes
// RESOURCE_EXHAUSTED, and any other exception INTERNAL.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

template <class... Parts>
std::string Message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
void Require(bool holds, const Parts&... parts) {
  if (!holds) [[unlikely]] {
    throw InvalidArgument(Message(parts...));
  }
}

}  // namespace jax_devops
