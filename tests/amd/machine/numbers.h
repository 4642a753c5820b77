// The GPU's number types, named as in the ISA manuals.
#pragma once

#include <bit>
#include <cstdint>

namespace amd {

using u8 = uint8_t;
using i8 = int8_t;
using u16 = uint16_t;
using i16 = int16_t;
using u32 = uint32_t;
using i32 = int32_t;
using u64 = uint64_t;
using i64 = int64_t;
using f32 = float;
using f64 = double;
using std::bit_cast;

// IEEE half precision. The conversions have no branches, so that lane loops vectorize.
struct f16 {
  u16 bits;

  f16() = default;
  f16(f32 value) {
    const u32 word = bit_cast<u32>(value), size = word & 0x7fffffff;
    // Adding 0.5 leaves a subnormal's rounded significand in the low bits.
    const u32 subnormal = bit_cast<u32>(bit_cast<f32>(size) + 0.5f) - bit_cast<u32>(0.5f);
    const u32 normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const u32 special = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const u32 finite = size < (113u << 23) ? subnormal : normal;
    bits = (word >> 16 & 0x8000) | (size >= (143u << 23) ? special : finite);
  }
  operator f32() const {
    const u32 size = bits & 0x7fff;
    const u32 subnormal = bit_cast<u32>(static_cast<f32>(static_cast<i32>(size)) * 0x1p-24f);
    const u32 normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    return bit_cast<f32>((bits & 0x8000u) << 16 | (size < 0x400 ? subnormal : normal));
  }
};

// Rounds once: the step through f32 rounds to odd.
inline f16 RoundToHalf(f64 value) {
  const f32 near = static_cast<f32>(value);
  if (near == value || value != value) return near;
  const bool beyond = value > 0 ? near > value : near < value;
  return bit_cast<f32>((bit_cast<u32>(near) - beyond) | 1);
}

struct bf16 {
  u16 bits;

  bf16() = default;
  bf16(f32 value) {
    const u32 word = bit_cast<u32>(value);
    bits = (value != value ? word | 0x400000 : word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator f32() const { return bit_cast<f32>(u32{bits} << 16); }
};

}  // namespace amd
