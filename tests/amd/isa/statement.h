// One line of assembly, split into its parts.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "machine/module.h"

namespace amd {

// What decoding needs to know beyond the line itself.
struct Context {
  const Kernel& kernel;
  const Architecture& architecture;
  std::map<std::string_view, int> labels = {};
  int bytes_after_getpc = 0;
};

// How an instruction reads or writes an operand. kMask is one bit for each lane.
enum class Type : u8 { kNone, kMask, kB16, kF16, kB32, kF32, kB64, kI64, kF64 };

constexpr int Bits(Type type) { return type >= Type::kB64 ? 64 : type >= Type::kB32 ? 32 : 16; }

struct Operand {
  enum class Kind : u8 { kOff, kVector, kScalar, kScc, kInline, kLiteral, kReal, kLabel };

  Kind kind = Kind::kOff;  // Also "null": reads give 0, and writes are dropped.
  Type type = Type::kNone;
  int reg = 0;
  int count = 1;
  u64 value = 0;  // A constant's bits; those of an f64 for kReal.
  // The field of the register that is meant.
  u8 shift = 0, width = 32;
  bool sign_extend = false;
  bool widen = false;  // An f16 that is read as an f32.
  bool abs = false, neg = false;

  static Operand Constant(u64 value) { return {.kind = Kind::kInline, .value = value}; }
  static Operand Scalar(int reg) { return {.kind = Kind::kScalar, .reg = reg}; }

  bool is_vector() const { return kind == Kind::kVector; }
  bool is_constant() const { return kind >= Kind::kInline; }
  void SelectHalf(bool high) { shift = 16 * high, width = 16; }

  // This operand as an instruction of that type sees it: constants get their bits.
  Operand As(Type type) const;

  // The value of any operand but a vector register, before modifiers.
  u64 Uniform(const Wave& wave) const {
    if (kind == Kind::kScalar) return wave.s[reg] | (count > 1 ? u64{wave.s[reg + 1]} << 32 : 0);
    return kind == Kind::kScc ? wave.scc : value;
  }
  void SetUniform(Wave& wave, u64 bits) const {
    if (kind != Kind::kScalar) return;
    wave.s[reg] = bits;
    if (count > 1) wave.s[reg + 1] = bits >> 32;
  }
};

class Statement {
 public:
  Statement(std::string_view text, const Context& context);

  // Decoders take the modifiers that they implement; any that is left is an error.
  std::optional<std::string_view> Take(std::string_view modifier);
  i64 TakeInteger(std::string_view modifier, i64 otherwise = 0);
  // A list of flags such as [0,1,1], as bits from the lowest up.
  u32 TakeFlags(std::string_view modifier, u32 otherwise = 0);
  void RequireAllTaken() const;

  void RequireOperands(size_t count) const;
  int generation() const { return context.architecture.generation(); }

  const Context& context;
  std::string mnemonic;  // Without the parts that only name an encoding.
  std::vector<Operand> operands;

 private:
  std::vector<std::pair<std::string_view, std::string_view>> modifiers_;
};

// The numbers of a list such as [1,0,3,2].
std::vector<int> ParseList(std::string_view text);

}  // namespace amd
