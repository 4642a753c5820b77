// Conversions between number types.
#include "isa/arithmetic.h"
#include "isa/vector.h"

namespace amd {
namespace {

template <class T>
u32 Pack(T low, T high) {
  return ToBits(low) | u32{ToBits(high)} << 16;
}

f16 TowardZero(f32 a) {
  const f16 near = a;
  return std::abs(f32{near}) > std::abs(a) ? FromBits<f16>(near.bits - 1u) : near;
}

}  // namespace

void DefineConversions() {
  Vector("v_cvt_f32_i32 s_cvt_f32_i32", [](i32 a) -> f32 { return a; });
  Vector("v_cvt_f32_u32 s_cvt_f32_u32", [](u32 a) -> f32 { return a; });
  Vector("v_cvt_f32_f16 s_cvt_f32_f16", [](f16 a) { return Quiet<f32>(a); });
  Vector("v_cvt_f32_bf16", [](bf16 a) -> f32 { return a; });
  Vector("v_cvt_f32_f64", [](f64 a) -> f32 { return a; });
  Vector("v_cvt_f32_ubyte0", [](u32 a) -> f32 { return u8(a); });
  Vector("v_cvt_f32_ubyte1", [](u32 a) -> f32 { return u8(a >> 8); });
  Vector("v_cvt_f32_ubyte2", [](u32 a) -> f32 { return u8(a >> 16); });
  Vector("v_cvt_f32_ubyte3", [](u32 a) -> f32 { return u8(a >> 24); });
  Vector("v_cvt_f64_i32", [](i32 a) -> f64 { return a; });
  Vector("v_cvt_f64_u32", [](u32 a) -> f64 { return a; });
  Vector("v_cvt_f64_f32", [](f32 a) -> f64 { return a; });
  Vector("v_cvt_f16_f32 s_cvt_f16_f32", [](f32 a) -> f16 { return a; });
  Vector("v_cvt_f16_i16", [](i16 a) -> f16 { return f32(a); });
  Vector("v_cvt_f16_u16", [](u16 a) -> f16 { return f32(a); });

  Vector("v_cvt_i32_f32 s_cvt_i32_f32", [](f32 a) { return Saturate<i32>(a); });
  Vector("v_cvt_u32_f32 s_cvt_u32_f32", [](f32 a) { return Saturate<u32>(a); });
  Vector("v_cvt_i32_f64", [](f64 a) { return Saturate<i32>(a); });
  Vector("v_cvt_u32_f64", [](f64 a) { return Saturate<u32>(a); });
  Vector("v_cvt_i16_f16", [](f16 a) { return Saturate<i16, f32>(a); });
  Vector("v_cvt_u16_f16", [](f16 a) { return Saturate<u16, f32>(a); });
  Vector("v_cvt_flr_i32_f32 v_cvt_floor_i32_f32",
         [](f32 a) { return Saturate<i32>(std::floor(a)); });
  Vector("v_cvt_i32_i16", [](i16 a) -> i32 { return a; });
  Vector("v_cvt_u32_u16", [](u16 a) -> u32 { return a; });

  Vector("v_pack_b32_f16", [](f16 a, f16 b) { return Pack(a, b); });
  Vector("v_cvt_pk_f16_f32", [](f32 a, f32 b) { return Pack<f16>(a, b); });
  Vector("v_cvt_pk_bf16_f32", [](f32 a, f32 b) { return Pack<bf16>(a, b); });
  Vector("v_cvt_pkrtz_f16_f32 v_cvt_pk_rtz_f16_f32 s_cvt_pk_rtz_f16_f32",
         [](f32 a, f32 b) { return Pack(TowardZero(a), TowardZero(b)); });
  Vector("v_cvt_pk_i16_i32", [](i32 a, i32 b) { return Pack(Saturate<i16>(a), Saturate<i16>(b)); });
  Vector("v_cvt_pk_u16_u32", [](u32 a, u32 b) { return Pack(Saturate<u16>(a), Saturate<u16>(b)); });
}

}  // namespace amd
