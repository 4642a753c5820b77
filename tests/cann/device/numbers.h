// CANN's element types.
#pragma once

#include <cstdint>

namespace npu {

enum Type : int {
  F32 = 0,
  F16 = 1,
  I8 = 2,
  I32 = 3,
  U8 = 4,
  I16 = 6,
  U16 = 7,
  U32 = 8,
  I64 = 9,
  U64 = 10,
  F64 = 11,
  BOOL = 12,
  C64 = 16,
  C128 = 17,
  BF16 = 27,
};

using Types = uint32_t;

template <class... Each>
constexpr Types AnyOf(Each... types) {
  return ((Types{1} << types) | ...);
}

inline constexpr Types kShortFloats = AnyOf(F16, BF16, F32), kFloats = kShortFloats | AnyOf(F64);
inline constexpr Types kCommonIntegers = AnyOf(I8, I16, I32, I64, U8);
inline constexpr Types kIntegers = kCommonIntegers | AnyOf(U16, U32, U64);
inline constexpr Types kComplex = AnyOf(C64, C128);
inline constexpr Types kAllTypes = kFloats | kIntegers | kComplex | AnyOf(BOOL);

constexpr bool IsAmong(Type type, Types types) {
  return type >= 0 && type < 32 && types >> type & 1;
}

// Holds every real value of every type exactly.
using Number = long double;

int Width(Type type);
Number Decode(Type type, const unsigned char* bytes);
// In saturation mode, a float is 0 for NaN and its type's largest for anything beyond that.
Number Saturated(Type type, Number value);
// Floats round to nearest even, and integers wrap.
void Encode(Type type, Number value, unsigned char* bytes);

}  // namespace npu
