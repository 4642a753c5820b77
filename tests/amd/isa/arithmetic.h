// Arithmetic that several instructions share.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "isa/table.h"

namespace amd {

template <class T>
constexpr int kBits = 8 * sizeof(T);

// A subnormal becomes the zero of its sign.
inline f32 Flush(f32 a, f32 smallest_normal = 0x1p-126f) {
  return std::abs(a) < smallest_normal ? std::copysign(0.f, a) : a;
}

// These prefer a number to a NaN, and order -0 before +0.
template <class T>
T Min(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return std::min(a, b);
  } else {
    return a == b ? FromBits<T>(BitsOf<T>(ToBits(a) | ToBits(b))) : a < b || b != b ? a : b;
  }
}

template <class T>
T Max(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return std::max(a, b);
  } else {
    return a == b ? FromBits<T>(BitsOf<T>(ToBits(a) & ToBits(b))) : a > b || b != b ? a : b;
  }
}

template <class T>
T Median(T a, T b, T c) {
  return Max(Min(a, b), Min(Max(a, b), c));
}

// The highest bit of the fraction tells a quiet NaN from a signaling one.
template <class T>
constexpr BitsOf<T> kQuietBit = BitsOf<T>{1} << (std::numeric_limits<T>::digits - 2);

template <class T>
T Quiet(T a) {
  return a != a ? FromBits<T>(ToBits(a) | kQuietBit<T>) : a;
}

// The integer nearest to `value` toward zero; 0 for a NaN.
template <class T, class From>
T Saturate(From value) {
  constexpr T kLow = std::numeric_limits<T>::min(), kHigh = std::numeric_limits<T>::max();
  if (value != value) return 0;
  return value <= From(kLow) ? kLow : value >= From(kHigh) ? kHigh : static_cast<T>(value);
}

// `width` bits from `offset` up, sign-extended if T is signed.
template <class T>
T Field(T value, u32 offset, u32 width) {
  if (width == 0) return 0;
  const u32 spare = kBits<T> - std::min<u32>(width, kBits<T>);
  return static_cast<T>(ToBits<T>(value >> offset) << spare) >> spare;
}

// The bit searches give -1 when there is no such bit.
template <class T>
i32 LeadingZeros(T value) {
  return value ? std::countl_zero(value) : -1;
}

template <class T>
i32 TrailingZeros(T value) {
  return value ? std::countr_zero(value) : -1;
}

template <class T>
i32 LeadingSigns(T value) {
  return LeadingZeros(ToBits<T>(value < 0 ? ~value : value));
}

inline u32 Reverse(u32 value) {
  u32 reversed = 0;
  for (int i = 0; i < 32; ++i) reversed |= (value >> i & 1) << (31 - i);
  return reversed;
}

inline Flagged<u32> AddWithCarry(u32 a, u32 b, bool carry) {
  const u32 sum = a + b, total = sum + carry;
  return {total, bool((sum < a) | (total < sum))};
}

inline Flagged<u32> SubtractWithBorrow(u32 a, u32 b, bool borrow) {
  return {a - b - borrow, bool((a < b) | (a - b < u32{borrow}))};
}

// How two values relate. A comparison is the set of relations for which it holds.
enum Relation : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class T>
bool Holds(T a, T b, u32 relations) {
  const u32 ordered = (a < b) * kLess | (a == b) * kEqual | (a > b) * kGreater;
  return (ordered ? ordered : kUnordered) & relations;
}

inline constexpr std::pair<std::string_view, u32> kComparisons[] = {
    {"f", 0},    {"lt", 1},   {"eq", 2},   {"le", 3},   {"gt", 4},  {"lg", 5},
    {"ne", 5},   {"ge", 6},   {"o", 7},    {"u", 8},    {"nge", 9}, {"nlg", 10},
    {"ngt", 11}, {"nle", 12}, {"neq", 13}, {"nlt", 14}, {"t", 15},  {"tru", 15}};

}  // namespace amd
