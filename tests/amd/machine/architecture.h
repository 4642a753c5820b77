// What the emulator needs to know about a GPU architecture.
#pragma once

#include <string>

namespace amd {

struct Architecture {
  std::string name;  // Such as gfx942.

  // 9 for CDNA; 10, 11 and 12 for RDNA 2, 3 and 4. Two characters of the name follow it.
  int generation() const { return std::stoi(name.substr(3, name.size() - 5)); }
  int lanes() const { return generation() < 10 ? 64 : 32; }
  unsigned lds_bytes() const { return (name == "gfx950" ? 160 : 64) * 1024; }
};

}  // namespace amd
