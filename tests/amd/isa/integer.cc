// Vector moves, integer arithmetic and bit operations.
#include "isa/arithmetic.h"
#include "isa/vector.h"
#include "machine/fault.h"

namespace amd {
namespace {

u32 U24(u32 a) { return a & 0xffffff; }
i64 I24(u32 a) { return i32(a << 8) >> 8; }

u32 PermuteBytes(u32 high, u32 low, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 32; i += 8) {
    const u32 selector = selectors >> i & 0xff;
    const u32 byte = (selector & 4 ? high : low) >> 8 * (selector & 3);
    const u32 sign = -((selector & 2 ? high : low) >> (16 * (selector & 1) + 15) & 1);
    result |= ((selector < 8 ? byte : selector < 12 ? sign : -u32{selector > 12}) & 0xff) << i;
  }
  return result;
}

u32 TruthTable(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

template <class T>
void DefineOrder(std::string_view type) {
  Vector(Join("v_min_", type), [](T a, T b) { return Min(a, b); });
  Vector(Join("v_max_", type), [](T a, T b) { return Max(a, b); });
  Vector(Join("v_min3_", type), [](T a, T b, T c) { return Min(Min(a, b), c); });
  Vector(Join("v_max3_", type), [](T a, T b, T c) { return Max(Max(a, b), c); });
  Vector(Join("v_med3_", type), [](T a, T b, T c) { return Median(a, b, c); });
  Vector(Join("v_minmax_", type), [](T a, T b, T c) { return Max(Min(a, b), c); });
  Vector(Join("v_maxmin_", type), [](T a, T b, T c) { return Min(Max(a, b), c); });
  Vector(Join("v_add_", type, "_clamp"), [](T a, T b) { return Saturate<T>(i64{a} + b); });
  Vector(Join("v_sub_", type, "_clamp"), [](T a, T b) { return Saturate<T>(i64{a} - b); });
}

void Define16() {
  Vector("v_mov_b16", [](u16 a) { return a; });
  Vector("v_cndmask_b16", [](u16 a, u16 b, bool c) { return c ? b : a; });
  Vector("v_add_u16 v_add_i16", [](u16 a, u16 b) -> u16 { return a + b; });
  Vector("v_sub_u16 v_sub_i16", [](u16 a, u16 b) -> u16 { return a - b; });
  Vector("v_subrev_u16", [](u16 a, u16 b) -> u16 { return b - a; });
  Vector("v_mul_lo_u16", [](u16 a, u16 b) -> u16 { return u32{a} * b; });
  Vector("v_mad_u16 v_mad_i16 v_mad_legacy_u16 v_mad_legacy_i16",
         [](u16 a, u16 b, u16 c) -> u16 { return u32{a} * b + c; });
  Vector("v_mad_u32_u16", [](u16 a, u16 b, u32 c) { return u32{a} * b + c; });
  Vector("v_mad_i32_i16", [](i16 a, i16 b, u32 c) { return a * b + c; });
  Vector("v_and_b16", [](u16 a, u16 b) -> u16 { return a & b; });
  Vector("v_or_b16", [](u16 a, u16 b) -> u16 { return a | b; });
  Vector("v_xor_b16", [](u16 a, u16 b) -> u16 { return a ^ b; });
  Vector("v_not_b16", [](u16 a) -> u16 { return ~a; });
  Vector("v_bitop3_b16", [](u16 a, u16 b, u16 c, u32 t) -> u16 { return TruthTable(a, b, c, t); });
  Vector("v_lshlrev_b16", [](u16 n, u16 a) -> u16 { return a << (n & 15); });
  Vector("v_lshrrev_b16", [](u16 n, u16 a) -> u16 { return a >> (n & 15); });
  Vector("v_ashrrev_i16", [](u16 n, i16 a) -> i16 { return a >> (n & 15); });
}

void DefineArithmetic() {
  Vector("v_add_u32 v_add_i32", [](u32 a, u32 b) { return a + b; });
  Vector("v_sub_u32 v_sub_i32", [](u32 a, u32 b) { return a - b; });
  Vector("v_subrev_u32", [](u32 a, u32 b) { return b - a; });
  Vector("v_subrev_u32_clamp", [](u32 a, u32 b) { return b > a ? b - a : 0; });
  Vector("v_add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  Vector("v_add_co_u32", [](u32 a, u32 b) { return AddWithCarry(a, b, false); });
  Vector("v_sub_co_u32", [](u32 a, u32 b) { return SubtractWithBorrow(a, b, false); });
  Vector("v_subrev_co_u32", [](u32 a, u32 b) { return SubtractWithBorrow(b, a, false); });
  Vector("v_addc_co_u32 v_add_co_ci_u32",
         [](u32 a, u32 b, bool c) { return AddWithCarry(a, b, c); });
  Vector("v_subb_co_u32 v_sub_co_ci_u32",
         [](u32 a, u32 b, bool c) { return SubtractWithBorrow(a, b, c); });
  Vector("v_subbrev_co_u32 v_subrev_co_ci_u32",
         [](u32 a, u32 b, bool c) { return SubtractWithBorrow(b, a, c); });
  Vector("v_sad_u32", [](u32 a, u32 b, u32 c) { return Max(a, b) - Min(a, b) + c; });
  Vector("v_mul_lo_u32", [](u32 a, u32 b) { return a * b; });
  Vector("v_mul_hi_u32", [](u32 a, u32 b) { return u32(u64{a} * b >> 32); });
  Vector("v_mul_hi_i32", [](i32 a, i32 b) { return i32(i64{a} * b >> 32); });
  Vector("v_mul_u32_u24", [](u32 a, u32 b) { return U24(a) * U24(b); });
  Vector("v_mul_i32_i24", [](u32 a, u32 b) { return u32(I24(a) * I24(b)); });
  Vector("v_mul_hi_u32_u24", [](u32 a, u32 b) { return u32(u64{U24(a)} * U24(b) >> 32); });
  Vector("v_mul_hi_i32_i24", [](u32 a, u32 b) { return u32(I24(a) * I24(b) >> 32); });
  Vector("v_mad_u32_u24", [](u32 a, u32 b, u32 c) { return U24(a) * U24(b) + c; });
  Vector("v_mad_i32_i24", [](u32 a, u32 b, u32 c) { return u32(I24(a) * I24(b) + c); });
  Vector("v_mad_u64_u32 v_mad_co_u64_u32", [](u32 a, u32 b, u64 c) {
    const u64 sum = u64{a} * b + c;
    return Flagged<u64>{sum, sum < c};
  });
  Vector("v_mad_i64_i32 v_mad_co_i64_i32", [](i32 a, i32 b, i64 c) {
    const i64 product = i64{a} * b, sum = ToBits(product) + ToBits(c);
    // The flag is bit 64 of the exact sum.
    return Flagged<i64>{sum, ((product & c) | ((product | c) & sum)) < 0};
  });
}

void DefineBits() {
  Vector("v_mov_b32 v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32",
         [](u32 a) { return a; });
  Vector("v_mov_b64", [](u64 a) { return a; });
  Vector("v_cndmask_b32", [](u32 a, u32 b, bool c) { return c ? b : a; });
  Vector("v_and_b32", [](u32 a, u32 b) { return a & b; });
  Vector("v_or_b32", [](u32 a, u32 b) { return a | b; });
  Vector("v_xor_b32", [](u32 a, u32 b) { return a ^ b; });
  Vector("v_xnor_b32", [](u32 a, u32 b) { return ~(a ^ b); });
  Vector("v_not_b32", [](u32 a) { return ~a; });
  Vector("v_or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  Vector("v_xor3_b32", [](u32 a, u32 b, u32 c) { return a ^ b ^ c; });
  Vector("v_and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  Vector("v_xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  Vector("v_bitop3_b32", [](u32 a, u32 b, u32 c, u32 table) { return TruthTable(a, b, c, table); });
  Vector("v_lshlrev_b32", [](u32 n, u32 a) { return a << (n & 31); });
  Vector("v_lshrrev_b32", [](u32 n, u32 a) { return a >> (n & 31); });
  Vector("v_ashrrev_i32", [](u32 n, i32 a) { return a >> (n & 31); });
  Vector("v_lshlrev_b64", [](u32 n, u64 a) { return a << u64{n & 63}; });
  Vector("v_lshrrev_b64", [](u32 n, u64 a) { return a >> u64{n & 63}; });
  Vector("v_ashrrev_i64", [](u32 n, i64 a) { return a >> u64{n & 63}; });
  Vector("v_lshl_add_u32", [](u32 a, u32 n, u32 b) { return (a << (n & 31)) + b; });
  // Counts over 4 are not supported, and shift by nothing.
  Vector("v_lshl_add_u64",
         [](u64 a, u32 n, u64 b) { return ((n & 7) > 4 ? a : a << u64{n & 7}) + b; });
  Vector("v_add_lshl_u32", [](u32 a, u32 b, u32 n) { return (a + b) << (n & 31); });
  Vector("v_lshl_or_b32", [](u32 a, u32 n, u32 b) { return a << (n & 31) | b; });
  Vector("v_bfe_u32", [](u32 a, u32 at, u32 n) { return Field(a, at & 31, n & 31); });
  Vector("v_bfe_i32", [](i32 a, u32 at, u32 n) { return Field(a, at & 31, n & 31); });
  Vector("v_bfi_b32", [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  Vector("v_bfm_b32", [](u32 n, u32 at) { return ((1u << (n & 31)) - 1) << (at & 31); });
  Vector("v_alignbit_b32", [](u32 a, u32 b, u32 n) { return u32((u64{a} << 32 | b) >> (n & 31)); });
  Vector("v_alignbyte_b32",
         [](u32 a, u32 b, u32 n) { return u32((u64{a} << 32 | b) >> 8 * (n & 3)); });
  Vector("v_perm_b32", [](u32 a, u32 b, u32 selectors) { return PermuteBytes(a, b, selectors); });
  Vector("v_bfrev_b32", [](u32 a) { return Reverse(a); });
  Vector("v_bcnt_u32_b32", [](u32 a, u32 b) { return std::popcount(a) + b; });
  Vector("v_ffbh_u32 v_clz_i32_u32", [](u32 a) { return LeadingZeros(a); });
  Vector("v_ffbl_b32 v_ctz_i32_b32", [](u32 a) { return TrailingZeros(a); });
  Vector("v_ffbh_i32 v_cls_i32", [](i32 a) { return LeadingSigns(a); });
}

}  // namespace

void DefineIntegers() {
  Define16();
  DefineArithmetic();
  DefineBits();
  DefineOrder<i16>("i16");
  DefineOrder<u16>("u16");
  DefineOrder<i32>("i32");
  DefineOrder<u32>("u32");
}

}  // namespace amd
