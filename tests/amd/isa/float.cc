// Floating-point arithmetic. What the hardware approximates to 1 ULP is rounded correctly here.
#include "isa/arithmetic.h"
#include "isa/vector.h"
#include "machine/fault.h"

namespace amd {
namespace {

template <class T>
T Fma(T a, T b, T c) {
  if constexpr (std::is_same_v<T, f16>) {
    return RoundToHalf(f64{a} * f64{b} + f64{c});
  } else {
    return std::fma(a, b, c);
  }
}

template <class T>
bool Signals(T a) {
  return a != a && !(ToBits(a) & kQuietBit<T>);
}

// Before RDNA 4, a signaling NaN wins over a number. In RDNA 4's *_num forms it does not.
template <class T, bool kNum>
struct Extremes {
  static T Settle(T a, T b, T chosen) {
    return Quiet(kNum ? chosen : Signals(a) ? a : Signals(b) ? b : chosen);
  }
  static T Low(T a, T b) { return Settle(a, b, Min(a, b)); }
  static T High(T a, T b) { return Settle(a, b, Max(a, b)); }
  static T Middle(T a, T b, T c) {
    return a != a || b != b || c != c ? Low(Low(a, b), c) : Median(a, b, c);
  }
};

template <class T, bool kNum>
void DefineExtremes() {
  using E = Extremes<decltype(T() + T()), kNum>;
  const auto names = [](std::string_view stem) {
    const std::string name = Join(stem, kNum ? "_num_f" : "_f", kBits<T>);
    return Join("v_", name, " s_", name);
  };
  Vector(names("min"), [](T a, T b) -> T { return E::Low(a, b); });
  Vector(names("max"), [](T a, T b) -> T { return E::High(a, b); });
  if constexpr (sizeof(T) < 8) {
    Vector(names("min3"), [](T a, T b, T c) -> T { return E::Low(E::Low(a, b), c); });
    Vector(names("max3"), [](T a, T b, T c) -> T { return E::High(E::High(a, b), c); });
    Vector(names("med3"), [](T a, T b, T c) -> T { return E::Middle(a, b, c); });
    Vector(names("minmax"), [](T a, T b, T c) -> T { return E::High(E::Low(a, b), c); });
    Vector(names("maxmin"), [](T a, T b, T c) -> T { return E::Low(E::High(a, b), c); });
  }
}

// IEEE 754-2019's minimum and maximum, which keep a NaN.
template <class T>
T Minimum(T a, T b) {
  return a != a ? a : b != b ? b : Min(a, b);
}

template <class T>
T Maximum(T a, T b) {
  return a != a ? a : b != b ? b : Max(a, b);
}

// Division is v_div_scale, a reciprocal refined by FMAs, v_div_fmas and v_div_fixup. The first and
// the third scale by powers of two so that no step in between leaves the normal range.
template <class T>
struct Division {
  using Limits = std::numeric_limits<T>;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kScale = kSingle ? 64 : 128;
  static constexpr int kHugeQuotient = kSingle ? 96 : 768;
  static constexpr int kTinyNumerator = kSingle ? 23 : 53;
  static constexpr int kUnderflow = kSingle ? -150 : -1075;

  static int Exponent(T a) { return ToBits(std::abs(a)) >> (Limits::digits - 1); }

  static Flagged<T> Scale(T a, T denominator, T numerator) {
    if (numerator == 0 || denominator == 0) return {Limits::quiet_NaN(), false};
    const T up = std::ldexp(a, kScale), down = std::ldexp(a, -kScale);
    const bool tiny_reciprocal = std::abs(1 / denominator) < Limits::min();
    const bool tiny_quotient =
        std::abs(static_cast<long double>(numerator) / denominator) < Limits::min();
    if (Exponent(numerator) - Exponent(denominator) >= kHugeQuotient)
      return {a == denominator ? up : a, true};
    if (Exponent(denominator) == 0) return {up, false};
    if (tiny_reciprocal && tiny_quotient) return {a == denominator ? down : a, true};
    if (tiny_reciprocal) return {down, false};
    if (tiny_quotient) return {a == numerator ? up : a, true};
    return {Exponent(numerator) <= kTinyNumerator ? up : a, false};
  }

  static T Fmas(T a, T b, T quotient, bool scaled) {
    if (!scaled) return std::fma(a, b, quotient);
    if (std::abs(quotient) >= 1) return std::ldexp(std::fma(a, b, quotient), kScale);
    return std::ldexp(std::fmal(a, b, quotient), -kScale);
  }

  static T Fixup(T quotient, T denominator, T numerator) {
    const auto special = [](T a) { return a == 0 || !std::isfinite(a); };
    if (special(numerator) || special(denominator)) return numerator / denominator;
    T size = std::isfinite(quotient) ? std::abs(quotient) : Limits::infinity();
    if (Exponent(numerator) - Exponent(denominator) < kUnderflow) size = 0;
    return std::signbit(numerator) != std::signbit(denominator) ? -size : size;
  }
};

template <class T>
void DefineFloatsOf() {
  // Arithmetic on f16 goes through f32, which is wide enough that rounding twice does no harm.
  using W = decltype(T() + T());
  // RDNA 4 has many of these in the scalar unit too.
  const auto names = [](std::initializer_list<std::string_view> stems) {
    std::string all;
    for (const auto stem : stems)
      all += Join("v_", stem, "_f", kBits<T>, " s_", stem, "_f", kBits<T>, " ");
    return all;
  };
  Vector(names({"add"}), [](T a, T b) -> T { return a + b; });
  Vector(names({"sub"}), [](T a, T b) -> T { return a - b; });
  Vector(names({"subrev"}), [](T a, T b) -> T { return b - a; });
  Vector(names({"mul"}), [](T a, T b) -> T { return a * b; });
  Vector(names({"fma", "fmac", "fmaak", "fmamk"}), [](T a, T b, T c) { return Fma(a, b, c); });
  DefineExtremes<T, false>();
  DefineExtremes<T, true>();
  Vector(names({"minimum"}), [](T a, T b) -> T { return Minimum<W>(a, b); });
  Vector(names({"maximum"}), [](T a, T b) -> T { return Maximum<W>(a, b); });
  Vector(names({"trunc"}), [](T a) -> T { return std::trunc(W{a}); });
  Vector(names({"floor"}), [](T a) -> T { return std::floor(W{a}); });
  Vector(names({"ceil"}), [](T a) -> T { return std::ceil(W{a}); });
  Vector(names({"rndne"}), [](T a) -> T { return std::nearbyint(W{a}); });
  if constexpr (sizeof(T) < 8) {
    Vector(names({"minimum3"}), [](T a, T b, T c) -> T { return Minimum<W>(Minimum<W>(a, b), c); });
    Vector(names({"maximum3"}), [](T a, T b, T c) -> T { return Maximum<W>(Maximum<W>(a, b), c); });
  }
  if constexpr (sizeof(T) > 2) {
    using D = Division<T>;
    Vector(names({"div_scale"}), [](T a, T b, T c) { return D::Scale(a, b, c); });
    Vector(names({"div_fmas"}), [](T a, T b, T c, bool vcc) { return D::Fmas(a, b, c, vcc); });
    Vector(names({"div_fixup"}), [](T a, T b, T c) { return D::Fixup(a, b, c); });
    Vector(names({"ldexp"}), [](T a, i32 n) { return std::ldexp(a, n); });
    Vector(names({"fract"}),
           [](T a) { return std::min(a - std::floor(a), std::nextafter(T{1}, T{0})); });
    Vector(names({"frexp_mant"}), [](T a) {
      int exponent;
      return std::frexp(a, &exponent);
    });
    Vector(names({"frexp_exp_i32"}),
           [](T a) { return a != 0 && std::isfinite(a) ? std::ilogb(a) + 1 : 0; });
  }
}

// The f64 estimates are good to 2^29 ULP, so only that much of them is kept.
f64 Estimate(f64 a) { return std::isnormal(a) ? FromBits<f64>(ToBits(a) >> 28 << 28) : a; }

}  // namespace

void DefineFloats() {
  DefineFloatsOf<f16>();
  DefineFloatsOf<f32>();
  DefineFloatsOf<f64>();

  // v_mad_f32 and the f32 transcendental unit have no subnormals, whatever the mode.
  Vector("v_mad_f32 v_mac_f32 v_madak_f32 v_madmk_f32",
         [](f32 a, f32 b, f32 c) { return Flush(Flush(Flush(a) * Flush(b)) + Flush(c)); });
  Vector("v_rcp_f32 v_rcp_iflag_f32 v_s_rcp_f32", [](f32 a) { return Flush(1 / Flush(a)); });
  Vector("v_sqrt_f32 v_s_sqrt_f32", [](f32 a) { return std::sqrt(Flush(a)); });
  Vector("v_rsq_f32 v_s_rsq_f32", [](f32 a) -> f32 { return 1 / std::sqrt(f64{Flush(a)}); });
  Vector("v_exp_f32 v_s_exp_f32", [](f32 a) { return Flush(std::exp2(a)); });
  Vector("v_log_f32 v_s_log_f32", [](f32 a) { return std::log2(Flush(a)); });

  Vector("v_rcp_f16 v_s_rcp_f16", [](f16 a) -> f16 { return 1 / a; });
  Vector("v_sqrt_f16 v_s_sqrt_f16", [](f16 a) -> f16 { return std::sqrt(f32{a}); });
  Vector("v_rsq_f16 v_s_rsq_f16", [](f16 a) -> f16 { return 1 / std::sqrt(f32{a}); });
  Vector("v_exp_f16 v_s_exp_f16", [](f16 a) -> f16 { return std::exp2(f32{a}); });
  Vector("v_log_f16 v_s_log_f16", [](f16 a) -> f16 { return std::log2(f32{a}); });
  Vector("v_ldexp_f16", [](f16 a, i16 n) -> f16 { return std::ldexp(f32{a}, n); });
  Vector("v_div_fixup_f16",
         [](f16 a, f16 b, f16 c) -> f16 { return Division<f32>::Fixup(a, b, c); });

  Vector("v_rcp_f64", [](f64 a) { return Estimate(1 / a); });
  Vector("v_sqrt_f64", [](f64 a) { return Estimate(std::sqrt(a)); });
  Vector("v_rsq_f64", [](f64 a) { return Estimate(1 / std::sqrt(a)); });
}

}  // namespace amd
