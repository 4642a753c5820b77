// What the emulator needs to know about a GPU architecture.
#pragma once

#include <string>

namespace amd {

struct Architecture {
  std::string name;  // A GPU such as gfx942, or a target for a family such as gfx11-generic.

  // 9 for CDNA; 10, 11 and 12 for RDNA 2, 3 and 4.
  int generation() const { return name[3] == '9' ? 9 : std::stoi(name.substr(3, 2)); }
  int lanes() const { return generation() < 10 ? 64 : 32; }
  unsigned lds_bytes() const { return (name == "gfx950" ? 160 : 64) * 1024; }

  // Whether this GPU loads code for `target`, by the table of generic processors in AMDGPUUsage.
  bool Runs(const Architecture& target) const {
    const auto within = [&](const char* first, const char* last) {
      return name >= first && name <= last;
    };
    if (target.name == "gfx10-3-generic") return within("gfx1030", "gfx1036");
    if (target.name == "gfx11-generic") {
      return within("gfx1100", "gfx1103") || within("gfx1150", "gfx1153");
    }
    if (target.name == "gfx12-generic") return within("gfx1200", "gfx1201");
    return target.name == name;
  }
};

}  // namespace amd
