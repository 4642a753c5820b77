// cast. Each pair of types has one loop over whole blocks, which the compiler vectorizes. 16-bit
// floats go through float32 on both sides, as in XLA.
#include "cpu/kernels/walk.h"
#include "ops/elementwise.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace {

using Caster = void (*)(void* to, const void* from, int64_t blocks);

// A bool's byte. C++'s own bool does not vectorize.
enum class Bool : uint8_t {};

template <class To, class From>
JAX_DEVOPS_SIMD To CastOne(From x) {
  if constexpr (std::is_same_v<To, Bool>) {
    return static_cast<Bool>(x != 0);
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    constexpr int kBits = 8 * sizeof(To) - std::is_signed_v<To>;
    constexpr From kAbove = From(uint64_t{1} << (kBits - 1)) * 2;
    constexpr From kLeast = std::is_signed_v<To> ? -kAbove : 0;
    const From inside = x < kAbove ? Max(x, kLeast) : 0;  // NaN too becomes 0.
    return x >= kAbove ? static_cast<To>(~uint64_t{0} >> (64 - kBits)) : static_cast<To>(inside);
  } else {
    return static_cast<To>(x);
  }
}

template <class To, class From>
void CastBlocks(void* __restrict to, const void* __restrict from, int64_t blocks) {
  if constexpr (kIsHalf<To> || kIsHalf<From>) {
    Convert(static_cast<To*>(to), static_cast<const From*>(from), blocks * kBlockElements);
  } else {
    for (int64_t i = 0; i < blocks * kBlockElements; ++i) {
      static_cast<To*>(to)[i] = CastOne<To>(static_cast<const From*>(from)[i]);
    }
  }
}

template <class From, class Unsigned>
Caster ToInteger(bool is_signed) {
  // Wrapping gives the same bits for either sign; saturation does not.
  if constexpr (std::is_floating_point_v<From>) {
    if (is_signed) return CastBlocks<std::make_signed_t<Unsigned>, From>;
  }
  return CastBlocks<Unsigned, From>;
}

bool IsSigned(Dtype dtype) { return dtype >= Dtype::kI8 && dtype <= Dtype::kI64; }
bool IsHalf(Dtype dtype) { return dtype == Dtype::kF16 || dtype == Dtype::kBF16; }

template <class From>
Caster CasterFrom(Dtype to) {
  if (to == Dtype::kBool) return CastBlocks<Bool, From>;
  if (to == Dtype::kF32) return CastBlocks<float, From>;
  if (to == Dtype::kF64) return CastBlocks<double, From>;
  Caster caster;
  WithUnsignedType(SizeOf(to), [&]<class To>() { caster = ToInteger<From, To>(IsSigned(to)); });
  return caster;
}

// A 16-bit float pairs only with float32.
Caster FindCaster(Dtype to, Dtype from) {
  if (from == Dtype::kF16) return CastBlocks<float, F16>;
  if (from == Dtype::kBF16) return CastBlocks<float, BF16>;
  if (to == Dtype::kF16) return CastBlocks<F16, float>;
  if (to == Dtype::kBF16) return CastBlocks<BF16, float>;
  if (from == Dtype::kF32) return CasterFrom<float>(to);
  if (from == Dtype::kF64) return CasterFrom<double>(to);
  Caster caster;
  WithUnsignedType(SizeOf(from), [&]<class From>() {
    caster = IsSigned(from) ? CasterFrom<std::make_signed_t<From>>(to) : CasterFrom<From>(to);
  });
  return caster;
}

class Conversion {
 public:
  Conversion(Dtype to, Dtype from) : to_bytes_(SizeOf(to)), from_bytes_(SizeOf(from)) {
    if (to == from) return;
    const bool staged = (IsHalf(to) || IsHalf(from)) && to != Dtype::kF32 && from != Dtype::kF32;
    first_ = FindCaster(staged ? Dtype::kF32 : to, from);
    if (staged) second_ = FindCaster(to, Dtype::kF32);
  }

  void Cast(char* to, const char* from, int64_t count) const {
    if (!first_) return void(__builtin_memcpy(to, from, count * to_bytes_));
    const int64_t rest = count % kBlockElements, whole = count - rest;
    CastWhole(to, from, whole / kBlockElements);
    if (rest == 0) return;
    alignas(64) char last_from[8 * kBlockElements] = {}, last_to[8 * kBlockElements];
    __builtin_memcpy(last_from, from + whole * from_bytes_, rest * from_bytes_);
    CastWhole(last_to, last_from, 1);
    __builtin_memcpy(to + whole * to_bytes_, last_to, rest * to_bytes_);
  }

 private:
  void CastWhole(char* to, const char* from, int64_t blocks) const {
    if (!second_) return first_(to, from, blocks);
    constexpr int64_t kStagedBlocks = 8;  // Small beside L1, large beside two calls.
    alignas(64) float staged[kStagedBlocks * kBlockElements];
    for (int64_t block = 0; block < blocks; block += kStagedBlocks) {
      const int64_t count = Min(kStagedBlocks, blocks - block);
      first_(staged, from + block * kBlockElements * from_bytes_, count);
      second_(to + block * kBlockElements * to_bytes_, staged, count);
    }
  }

  int to_bytes_, from_bytes_;
  Caster first_ = nullptr, second_ = nullptr;
};

}  // namespace

void Run(const ops::Cast& op, const Pool& pool) {
  const Conversion conversion(op.to, op.dtype);
  const double cost = StreamNanoseconds(SizeOf(op.to) + SizeOf(op.dtype));
  ParallelElements(pool, op.count, cost, [&](int64_t begin, int64_t end) {
    conversion.Cast(static_cast<char*>(op.y) + begin * SizeOf(op.to),
                    static_cast<const char*>(op.x) + begin * SizeOf(op.dtype), end - begin);
  });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
