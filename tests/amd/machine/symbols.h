// Reads a code object's ELF structure.
#pragma once

#include <elf.h>

#include <optional>
#include <span>
#include <string_view>

#include "machine/numbers.h"

namespace amd {

// The whole code object that starts at `image`. The linker puts the section headers last.
inline std::string_view WholeImage(const void* image) {
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  return {static_cast<const char*>(image), header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr)};
}

struct Symbol {
  const char* data;  // Within the image, or null for a symbol that starts as zeros.
  u64 size;
};

inline std::optional<Symbol> FindSymbol(std::string_view image, std::string_view name) {
  const char* base = image.data();
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(base);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(base + header.e_shoff);
  for (const Elf64_Shdr& table : std::span(sections, header.e_shnum)) {
    if (table.sh_type != SHT_SYMTAB && table.sh_type != SHT_DYNSYM) continue;
    const auto* entries = reinterpret_cast<const Elf64_Sym*>(base + table.sh_offset);
    for (const Elf64_Sym& entry : std::span(entries, table.sh_size / sizeof(Elf64_Sym))) {
      if (name != base + sections[table.sh_link].sh_offset + entry.st_name) continue;
      const Elf64_Shdr& home = sections[entry.st_shndx];
      if (home.sh_type == SHT_NOBITS) return Symbol{nullptr, entry.st_size};
      return Symbol{base + home.sh_offset + entry.st_value - home.sh_addr, entry.st_size};
    }
  }
  return std::nullopt;
}

}  // namespace amd
