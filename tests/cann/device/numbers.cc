#include "device/numbers.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

namespace npu {
namespace {

static_assert(LDBL_MANT_DIG >= 64);

template <class T>
T Read(const unsigned char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class T>
void Write(T value, unsigned char* bytes) {
  std::memcpy(bytes, &value, sizeof value);
}

// A 16-bit float with `fraction` bits after the point.
struct Short {
  int fraction;
  int bias() const { return (1 << (14 - fraction)) - 1; }
  int infinity() const { return (2 * bias() + 1) << fraction; }

  double Unpack(uint16_t bits) const {
    const int magnitude = bits & 0x7FFF, exponent = std::max(magnitude >> fraction, 1);
    const int digits = magnitude - ((exponent - 1) << fraction);
    const double value = magnitude > infinity() ? NAN
                         : magnitude == infinity()
                             ? INFINITY
                             : std::ldexp(digits, exponent - bias() - fraction);
    return bits & 0x8000 ? -value : value;
  }

  uint16_t Pack(double value) const {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isnan(value)) return 0x7FFF;
    if (value == 0) return sign;
    if (std::isinf(value) || std::ilogb(value) > bias()) return sign | infinity();
    const int exponent = std::max(std::ilogb(value), 1 - bias());
    // A carry out of the digits lands in the exponent, as it should.
    const int digits = std::nearbyint(std::ldexp(std::abs(value), fraction - exponent));
    return sign | (((exponent + bias() - 1) << fraction) + digits);
  }
};

constexpr Short kHalf{10}, kBrain{7};

}  // namespace

int Width(Type type) {
  return IsAmong(type, AnyOf(I8, U8, BOOL))          ? 1
         : IsAmong(type, AnyOf(I16, U16, F16, BF16)) ? 2
         : IsAmong(type, AnyOf(I32, U32, F32))       ? 4
         : type == C128                              ? 16
                                                     : 8;
}

Number Saturated(Type type, Number value) {
  if (!IsAmong(type, kFloats)) return value;
  const Short format = type == F16 ? kHalf : kBrain;
  const Number largest = type == F64   ? DBL_MAX
                         : type == F32 ? FLT_MAX
                                       : format.Unpack(format.infinity() - 1);
  return std::isnan(value) ? 0 : std::clamp(value, -largest, largest);
}

// clang-format off
Number Decode(Type type, const unsigned char* bytes) {
  switch (type) {
    case F16: return kHalf.Unpack(Read<uint16_t>(bytes));
    case BF16: return kBrain.Unpack(Read<uint16_t>(bytes));
    case F32: return Read<float>(bytes);
    case F64: return Read<double>(bytes);
    case I8: return Read<int8_t>(bytes);
    case I16: return Read<int16_t>(bytes);
    case I32: return Read<int32_t>(bytes);
    case I64: return Read<int64_t>(bytes);
    case U16: return Read<uint16_t>(bytes);
    case U32: return Read<uint32_t>(bytes);
    case U64: return Read<uint64_t>(bytes);
    default: return *bytes;
  }
}

void Encode(Type type, Number value, unsigned char* bytes) {
  switch (type) {
    case F16: return Write(kHalf.Pack(static_cast<double>(value)), bytes);
    case BF16: return Write(kBrain.Pack(static_cast<double>(value)), bytes);
    case F32: return Write(static_cast<float>(value), bytes);
    case F64: return Write(static_cast<double>(value), bytes);
    case BOOL: return Write<uint8_t>(value != 0, bytes);
    default: break;
  }
  const uint64_t bits = value < 0 ? static_cast<uint64_t>(static_cast<int64_t>(value))
                                  : static_cast<uint64_t>(value);
  std::memcpy(bytes, &bits, Width(type));
}
// clang-format on

}  // namespace npu
