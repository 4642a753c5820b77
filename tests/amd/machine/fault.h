// How the emulator reports what a kernel did wrong.
#pragma once

#include <concepts>
#include <stdexcept>
#include <string>
#include <string_view>

namespace amd {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void Append(std::string& text, std::string_view part) { text += part; }
void Append(std::string& text, std::integral auto part) { text += std::to_string(part); }

template <class... Parts>
std::string Join(const Parts&... parts) {
  std::string text;
  (Append(text, parts), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(const Parts&... parts) {
  throw Fault(Join(parts...));
}

}  // namespace amd
