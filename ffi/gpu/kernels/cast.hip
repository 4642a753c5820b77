// cast. A kernel serves all the types that widen exactly to one type, and picks the two ends at run
// time: a few scalar branches, where 156 kernels would cost minutes to build.
#include "gpu/kernels/map.h"

namespace jax_devops::gpu {

template <class T>
inline constexpr bool kIsFloat = __is_floating_point(T);

template <class To, class From>
JAX_DEVOPS_DEVICE To Saturate(From x) {
  constexpr int kBits = 8 * sizeof(To) - __is_signed(To);
  constexpr From kAbove = From(u64{1} << (kBits - 1)) * 2;
  constexpr From kLeast = __is_signed(To) ? -kAbove : 0;
  const From inside = x < kAbove ? Max(x, kLeast) : 0;  // NaN too becomes 0.
  return x >= kAbove ? static_cast<To>(~u64{0} >> (64 - kBits)) : static_cast<To>(inside);
}

// Calls load(T()) for the source type T, which is one that widens to Wide.
template <class Wide, class Load>
JAX_DEVOPS_DEVICE void WithSource(Dtype from, Load load) {
  if constexpr (kSame<Wide, f32>) {
    if (from == Dtype::kF16) return load(f16());
    if (from == Dtype::kBF16) return load(bf16());
  } else if constexpr (kSame<Wide, i32>) {
    if (from == Dtype::kBool || from == Dtype::kU8) return load(u8());
    if (from == Dtype::kI8) return load(i8());
    if (from == Dtype::kU16) return load(u16());
    if (from == Dtype::kI16) return load(i16());
  } else if constexpr (kSame<Wide, u64>) {
    if (from == Dtype::kU32) return load(u32());
  }
  load(Wide());
}

template <class Wide>
JAX_DEVOPS_DEVICE void Cast(const CastParams& p) {
  WithShare<kCastPackSize>(p, [&](auto share) {
    Wide values[share.kSize];
    WithSource<Wide>(p.from, [&]<class T>(T) {
      share.template Load<T>(p.x, values, [](T x) { return static_cast<Wide>(x); });
    });
    const auto store = [&](auto convert) {
      share.template Store<decltype(convert(Wide()))>(p.y, values, convert);
    };
    // Wrapping gives the same bits for either sign; saturation does not.
    const auto store_integer = [&]<class Signed, class Unsigned>(Signed, Unsigned) {
      if constexpr (kIsFloat<Wide>) {
        if (p.to >= Dtype::kU8) return store([](Wide x) { return Saturate<Unsigned>(x); });
        store([](Wide x) { return Saturate<Signed>(x); });
      } else {
        store([](Wide x) { return static_cast<Unsigned>(x); });
      }
    };
    // As in XLA, a 16-bit float is reached through float32.
    if (p.to == Dtype::kBF16) return store([](Wide x) { return bf16(f32(x)); });
    if (p.to == Dtype::kF16) return store([](Wide x) { return f16(f32(x)); });
    if (p.to == Dtype::kF32) return store([](Wide x) { return f32(x); });
    if (p.to == Dtype::kF64) return store([](Wide x) { return f64(x); });
    if (p.to == Dtype::kBool) return store([](Wide x) { return u8(x != 0); });
    if (p.to == Dtype::kI8 || p.to == Dtype::kU8) return store_integer(i8(), u8());
    if (p.to == Dtype::kI16 || p.to == Dtype::kU16) return store_integer(i16(), u16());
    if (p.to == Dtype::kI32 || p.to == Dtype::kU32) return store_integer(i32(), u32());
    store_integer(i64(), u64());
  });
}

#define JAX_DEVOPS_CAST(T) \
  JAX_DEVOPS_KERNEL(kElementwiseThreads) cast_##T(const CastParams p) { Cast<T>(p); }
JAX_DEVOPS_CAST(f32)
JAX_DEVOPS_CAST(f64)
JAX_DEVOPS_CAST(i32)
JAX_DEVOPS_CAST(i64)
JAX_DEVOPS_CAST(u64)

}  // namespace jax_devops::gpu
