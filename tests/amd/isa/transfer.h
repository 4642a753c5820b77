// What loads and stores have in common, whichever memory they address.
#pragma once

#include "isa/table.h"

namespace amd {

// How the bytes in memory relate to a lane's registers.
struct Format {
  enum Half : u8 { kWhole, kLow, kHigh };

  int bytes;
  bool is_signed = false;
  Half half = kWhole;
};

struct NamedFormat {
  std::string_view modern;  // As LDS instructions and all of RDNA 3 spell it.
  std::string_view legacy;
  Format format;
};

inline constexpr NamedFormat kLoadFormats[] = {
    {"u8", "ubyte", {1}},
    {"i8", "sbyte", {1, true}},
    {"u16", "ushort", {2}},
    {"i16", "sshort", {2, true}},
    {"b32", "dword", {4}},
    {"b64", "dwordx2", {8}},
    {"b96", "dwordx3", {12}},
    {"b128", "dwordx4", {16}},
    {"d16_u8 u8_d16", "ubyte_d16", {1, false, Format::kLow}},
    {"d16_i8 i8_d16", "sbyte_d16", {1, true, Format::kLow}},
    {"d16_b16 u16_d16", "short_d16", {2, false, Format::kLow}},
    {"d16_hi_u8 u8_d16_hi", "ubyte_d16_hi", {1, false, Format::kHigh}},
    {"d16_hi_i8 i8_d16_hi", "sbyte_d16_hi", {1, true, Format::kHigh}},
    {"d16_hi_b16 u16_d16_hi", "short_d16_hi", {2, false, Format::kHigh}},
};

inline constexpr NamedFormat kStoreFormats[] = {
    {"b8", "byte", {1}},
    {"b16", "short", {2}},
    {"b32", "dword", {4}},
    {"b64", "dwordx2", {8}},
    {"b96", "dwordx3", {12}},
    {"b128", "dwordx4", {16}},
    {"d16_hi_b8 b8_d16_hi", "byte_d16_hi", {1, false, Format::kHigh}},
    {"d16_hi_b16 b16_d16_hi", "short_d16_hi", {2, false, Format::kHigh}},
};

// Every spelling of the format after the prefix, as Define takes them.
std::string Spellings(std::string_view prefix, const NamedFormat& format);

// Calls body with the size as a constant, so that copies are inlined.
template <class Body>
void WithSize(int bytes, Body body) {
  switch (bytes) {
    case 1:
      return body(std::integral_constant<int, 1>());
    case 2:
      return body(std::integral_constant<int, 2>());
    case 4:
      return body(std::integral_constant<int, 4>());
    case 8:
      return body(std::integral_constant<int, 8>());
    case 12:
      return body(std::integral_constant<int, 12>());
    default:
      return body(std::integral_constant<int, 16>());
  }
}

// Fills registers from `reg` up in every active lane; read(lane, size, to) fetches its bytes.
template <class Read>
void LoadLanes(Wave& wave, int reg, Format format, Read read) {
  Row* rows = &wave.v[reg];
  WithSize(format.bytes, [&](auto size) {
    ForEachLane(wave.exec(), [&](int lane) {
      u32 words[(size + 3) / 4] = {};
      read(lane, size, words);
      if constexpr (size < 4) {
        if (format.is_signed) words[0] = size == 1 ? i32{i8(words[0])} : i32{i16(words[0])};
        // CDNA, with its error-correcting registers, clears the other half.
        const u32 old = wave.lanes == 64 ? 0 : rows[0][lane];
        if (format.half == Format::kLow) words[0] = (old & 0xffff0000) | (words[0] & 0xffff);
        if (format.half == Format::kHigh) words[0] = (old & 0xffff) | words[0] << 16;
      }
      for (int i = 0; i < (size + 3) / 4; ++i) rows[i][lane] = words[i];
    });
  });
}

template <class Write>
void StoreLanes(const Wave& wave, int reg, Format format, Write write) {
  const Row* rows = &wave.v[reg];
  WithSize(format.bytes, [&](auto size) {
    ForEachLane(wave.exec(), [&](int lane) {
      u32 words[(size + 3) / 4];
      for (int i = 0; i < (size + 3) / 4; ++i) words[i] = rows[i][lane];
      if (size < 4 && format.half == Format::kHigh) words[0] >>= 16;
      write(lane, size, words);
    });
  });
}

}  // namespace amd
