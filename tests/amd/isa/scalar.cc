// The scalar ALU. A definition's bool parameter is SCC, and so is a flag that it returns.
#include "isa/arithmetic.h"
#include "machine/fault.h"

namespace amd {
namespace {

struct ScalarSemantics {
  u64 (*run)(const u64* sources, bool& scc);
  Type result;
  std::vector<Type> sources;
};

template <class F, class R, class... A>
ScalarSemantics DescribeScalar(R (*)(A...)) {
  const auto run = [](const u64* sources, bool& scc) -> u64 {
    const R result = [&]<size_t... kI>(std::index_sequence<kI...>) {
      return F{}(FromBits<A>(sources[kI])...);
    }(std::index_sequence_for<A...>());
    if constexpr (std::is_same_v<R, bool>) {
      return scc = result;
    } else if constexpr (Outputs<R>::kFlag) {
      scc = result.flag;
      return ToBits(result.value);
    } else {
      return ToBits(result);
    }
  };
  return {run, Outputs<R>::kValue, {TypeOf<A>()...}};
}

// Rewrites the operands of a special encoding as destination and sources.
using Rewrite = std::function<void(std::vector<Operand>&)>;

void DefineScalar(std::string_view names, const ScalarSemantics& semantics,
                  const Rewrite& rewrite) {
  Define(names, [semantics, rewrite](Statement& statement) -> Action {
    std::vector<Operand>& operands = statement.operands;
    if (rewrite) rewrite(operands);
    if (semantics.result == Type::kNone) operands.insert(operands.begin(), Operand());
    if (!semantics.sources.empty() && semantics.sources.back() == Type::kMask) {
      operands.push_back({.kind = Operand::Kind::kScc});
    }
    statement.RequireOperands(1 + semantics.sources.size());
    std::array<Operand, 3> in;
    for (size_t i = 1; i < operands.size(); ++i)
      in[i - 1] = operands[i].As(semantics.sources[i - 1]);
    return [run = semantics.run, out = operands[0], in](Wave& wave) {
      const u64 sources[] = {in[0].Uniform(wave), in[1].Uniform(wave), in[2].Uniform(wave)};
      out.SetUniform(wave, run(sources, wave.scc));
    };
  });
}

template <class F>
void Scalar(std::string_view names, F definition, const Rewrite& rewrite = {}) {
  DefineScalar(names, DescribeScalar<F>(+definition), rewrite);
}

void ReadDestination(std::vector<Operand>& operands) {
  operands.insert(operands.begin(), Operand(operands.at(0)));
}

template <class T>
Flagged<T> NonZero(T value) {
  return {value, value != 0};
}

Flagged<i32> Overflowing(i64 exact) { return {i32(exact), exact != i32(exact)}; }

// A bitwise operation, and its form that saves EXEC and then combines the source with it.
template <class T, class F>
void Bitwise(std::initializer_list<std::string_view> names, F) {
  for (const std::string_view name : names) {
    Scalar(Join("s_", name, "_b", kBits<T>), [](T a, T b) { return NonZero<T>(F{}(a, b)); });
    Define(Join("s_", name, "_saveexec_b", kBits<T>), [](Statement& statement) -> Action {
      statement.RequireOperands(2);
      return [out = statement.operands[0], in = statement.operands[1].As(TypeOf<T>())](Wave& wave) {
        const T old = wave.exec(), mask = F{}(static_cast<T>(in.Uniform(wave)), old);
        out.SetUniform(wave, old);
        wave.SetMask(kExec, mask);
        wave.scc = mask != 0;
      };
    });
  }
}

template <class T>
void DefineScalarBits() {
  using S = std::make_signed_t<T>;
  constexpr int kN = kBits<T>, kLast = kN - 1;
  const auto b = [](std::string_view name) { return Join("s_", name, "_b", kBits<T>); };
  Bitwise<T>({"and"}, [](T a, T b) { return a & b; });
  Bitwise<T>({"or"}, [](T a, T b) { return a | b; });
  Bitwise<T>({"xor"}, [](T a, T b) { return a ^ b; });
  Bitwise<T>({"nand"}, [](T a, T b) { return ~(a & b); });
  Bitwise<T>({"nor"}, [](T a, T b) { return ~(a | b); });
  Bitwise<T>({"xnor"}, [](T a, T b) { return ~(a ^ b); });
  Bitwise<T>({"andn2", "and_not1"}, [](T a, T b) { return a & ~b; });
  Bitwise<T>({"orn2", "or_not1"}, [](T a, T b) { return a | ~b; });
  Scalar(b("mov"), [](T a) { return a; });
  Scalar(b("not"), [](T a) { return NonZero<T>(~a); });
  Scalar(b("cselect"), [](T a, T b, bool scc) { return scc ? a : b; });
  Scalar(b("cmov"), [](T old, T a, bool scc) { return scc ? a : old; }, ReadDestination);
  Scalar(b("lshl"), [](T a, u32 n) { return NonZero<T>(a << (n & kLast)); });
  Scalar(b("lshr"), [](T a, u32 n) { return NonZero<T>(a >> (n & kLast)); });
  Scalar(Join("s_ashr_i", kN), [](S a, u32 n) { return NonZero<S>(a >> (n & kLast)); });
  Scalar(b("bfm"), [](u32 n, u32 at) { return ((T{1} << (n & kLast)) - 1) << (at & kLast); });
  Scalar(Join("s_bfe_u", kN),
         [](T a, u32 f) { return NonZero(Field(a, f & kLast, f >> 16 & 127)); });
  Scalar(Join("s_bfe_i", kN),
         [](S a, u32 f) { return NonZero(Field(a, f & kLast, f >> 16 & 127)); });
  Scalar(b("bitcmp0"), [](T a, u32 n) { return (a >> (n & kLast) & 1) == 0; });
  Scalar(b("bitcmp1"), [](T a, u32 n) { return (a >> (n & kLast) & 1) == 1; });
  Scalar(b("bitset0"), [](T a, u32 n) { return a & ~(T{1} << (n & kLast)); }, ReadDestination);
  Scalar(b("bitset1"), [](T a, u32 n) { return a | T{1} << (n & kLast); }, ReadDestination);
  Scalar(b("bcnt1_i32"), [](T a) { return NonZero(std::popcount(a)); });
  Scalar(Join(b("ff1_i32"), " ", b("ctz_i32")), [](T a) { return TrailingZeros(a); });
  Scalar(Join(b("flbit_i32"), " s_clz_i32_u", kN), [](T a) { return LeadingZeros(a); });
}

template <class T>
void DefineComparisons(std::string_view type) {
  constexpr auto kHolds = [](T a, T b, u32 relations) { return Holds(a, b, relations); };
  for (const auto& [name, relations] : kComparisons) {
    const Operand which = Operand::Constant(relations);
    Scalar(Join("s_cmp_", name, "_", type), kHolds,
           [which](std::vector<Operand>& operands) { operands.push_back(which); });
    if constexpr (std::is_integral_v<T> && sizeof(T) == 4) {
      Scalar(Join("s_cmpk_", name, "_", type), kHolds, [which](std::vector<Operand>& operands) {
        u64& immediate = operands.at(1).value;
        immediate = std::is_signed_v<T> ? i64{i16(immediate)} : i64{u16(immediate)};
        operands.push_back(which);
      });
    }
  }
}

template <int kShift>
Flagged<u32> ShiftAdd(u32 a, u32 b) {
  const u64 sum = (u64{a} << kShift) + b;
  return {u32(sum), sum >> 32 != 0};
}

}  // namespace

void DefineScalars() {
  DefineScalarBits<u32>();
  DefineScalarBits<u64>();
  DefineComparisons<i32>("i32");
  DefineComparisons<u32>("u32");
  DefineComparisons<u64>("u64");
  DefineComparisons<f16>("f16");
  DefineComparisons<f32>("f32");

  Scalar("s_add_u32 s_add_co_u32", [](u32 a, u32 b) { return AddWithCarry(a, b, false); });
  Scalar("s_sub_u32 s_sub_co_u32", [](u32 a, u32 b) { return SubtractWithBorrow(a, b, false); });
  Scalar("s_addc_u32 s_add_co_ci_u32", [](u32 a, u32 b, bool c) { return AddWithCarry(a, b, c); });
  Scalar("s_subb_u32 s_sub_co_ci_u32",
         [](u32 a, u32 b, bool c) { return SubtractWithBorrow(a, b, c); });
  Scalar("s_add_i32 s_add_co_i32", [](i32 a, i32 b) { return Overflowing(i64{a} + b); });
  Scalar("s_sub_i32 s_sub_co_i32", [](i32 a, i32 b) { return Overflowing(i64{a} - b); });
  Scalar("s_add_u64", [](u64 a, u64 b) { return a + b; });
  Scalar("s_sub_u64", [](u64 a, u64 b) { return a - b; });
  Scalar("s_mul_u64", [](u64 a, u64 b) { return a * b; });
  Scalar("s_mul_i32", [](u32 a, u32 b) { return a * b; });
  Scalar("s_mul_hi_u32", [](u32 a, u32 b) { return u32(u64{a} * b >> 32); });
  Scalar("s_mul_hi_i32", [](i32 a, i32 b) { return i32(i64{a} * b >> 32); });
  Scalar("s_lshl1_add_u32", [](u32 a, u32 b) { return ShiftAdd<1>(a, b); });
  Scalar("s_lshl2_add_u32", [](u32 a, u32 b) { return ShiftAdd<2>(a, b); });
  Scalar("s_lshl3_add_u32", [](u32 a, u32 b) { return ShiftAdd<3>(a, b); });
  Scalar("s_lshl4_add_u32", [](u32 a, u32 b) { return ShiftAdd<4>(a, b); });
  Scalar("s_min_i32", [](i32 a, i32 b) { return Flagged<i32>{Min(a, b), a < b}; });
  Scalar("s_min_u32", [](u32 a, u32 b) { return Flagged<u32>{Min(a, b), a < b}; });
  Scalar("s_max_i32", [](i32 a, i32 b) { return Flagged<i32>{Max(a, b), a >= b}; });
  Scalar("s_max_u32", [](u32 a, u32 b) { return Flagged<u32>{Max(a, b), a >= b}; });
  Scalar("s_abs_i32", [](i32 a) { return NonZero<u32>(std::abs(i64{a})); });
  Scalar("s_absdiff_i32", [](u32 a, u32 b) { return NonZero<u32>(std::abs(i64{i32(a - b)})); });

  Scalar("s_movk_i32 s_sext_i32_i16", [](i16 a) { return i32{a}; });
  Scalar("s_cmovk_i32", [](i32 old, i16 k, bool scc) { return scc ? k : old; }, ReadDestination);
  Scalar(
      "s_addk_i32 s_addk_co_i32", [](i32 a, i16 k) { return Overflowing(i64{a} + k); },
      ReadDestination);
  Scalar("s_mulk_i32", [](u32 a, i16 k) { return a * k; }, ReadDestination);
  Scalar("s_sext_i32_i8", [](u32 a) { return i32{i8(a)}; });
  Scalar("s_brev_b32", [](u32 a) { return Reverse(a); });
  Scalar("s_brev_b64", [](u64 a) { return u64{Reverse(a)} << 32 | Reverse(a >> 32); });
  Scalar("s_flbit_i32 s_cls_i32", [](i32 a) { return LeadingSigns(a); });
  Scalar("s_flbit_i32_i64 s_cls_i32_i64", [](i64 a) { return LeadingSigns(a); });
  Scalar("s_pack_ll_b32_b16", [](u32 a, u32 b) { return (a & 0xffff) | b << 16; });
  Scalar("s_pack_lh_b32_b16", [](u32 a, u32 b) { return (a & 0xffff) | (b & 0xffff0000); });
  Scalar("s_pack_hl_b32_b16", [](u32 a, u32 b) { return a >> 16 | b << 16; });
  Scalar("s_pack_hh_b32_b16", [](u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); });
  Scalar("s_cvt_hi_f32_f16", [](u32 a) { return Quiet<f32>(FromBits<f16>(a >> 16)); });
  // Code has no address here; relocations are resolved to match.
  Define("s_getpc_b64", [](Statement& statement) -> Action {
    return [out = statement.operands.at(0)](Wave& wave) { out.SetUniform(wave, 0); };
  });
}

}  // namespace amd
