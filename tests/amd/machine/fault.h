// How the emulator reports what a kernel did wrong.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace amd {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A part of a message.
struct Piece : std::string {
  [[gnu::noinline]] Piece(std::string_view text) : std::string(text) {}
  [[gnu::noinline]] Piece(long long number) : std::string(std::to_string(number)) {}
};

[[gnu::noinline]] inline std::string JoinPieces(std::initializer_list<Piece> pieces) {
  std::string text;
  for (const Piece& piece : pieces) text += piece;
  return text;
}

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string Join(const Parts&... parts) {
  return JoinPieces({Piece(parts)...});
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(const Parts&... parts) {
  throw Fault(Join(parts...));
}

}  // namespace amd
