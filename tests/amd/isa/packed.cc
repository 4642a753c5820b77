// Packed and mixed-precision math, decoded into the plain instructions that they consist of.
#include <cmath>

#include "isa/vector.h"
#include "machine/text.h"

namespace amd {
namespace {

// The low or high element of a packed operand.
Operand Element(Operand operand, Type type, bool high) {
  operand = operand.As(type);
  if (Bits(type) == 16) {
    operand.SelectHalf(high);
  } else if (operand.is_constant()) {
    operand.value >>= 32 * high;
  } else {
    operand.reg += high;
    operand.count = 1;
  }
  return operand;
}

void DefinePair(std::string_view stem, Type type) {
  Define(Join("v_pk_", stem), [plain = Join("v_", stem), type](Statement& statement) {
    const u32 high[] = {statement.TakeFlags("op_sel"), statement.TakeFlags("op_sel_hi", ~0u)};
    const u32 negated[] = {statement.TakeFlags("neg_lo"), statement.TakeFlags("neg_hi")};
    VectorInstruction halves[2];
    for (const int half : {0, 1}) {
      Statement part = statement;
      part.mnemonic = plain;
      part.operands.at(0) = Element(part.operands[0], type, half);
      for (size_t i = 1; i < part.operands.size(); ++i) {
        part.operands[i] = Element(part.operands[i], type, high[half] >> (i - 1) & 1);
        part.operands[i].neg = negated[half] >> (i - 1) & 1;
      }
      halves[half] = DecodeVector(part);
      part.RequireAllTaken();
    }
    statement.Take("clamp");
    return Together(halves[0], halves[1]);
  });
}

// Each half of the result comes from a source of its own.
Action DecodeMove(Statement& statement) {
  statement.RequireOperands(3);
  const u32 high = statement.TakeFlags("op_sel");
  statement.Take("op_sel_hi");
  const auto half = [&](int i) {
    Statement part = statement;
    part.mnemonic = "v_mov_b32";
    part.operands = {Element(statement.operands[0], Type::kB32, i),
                     Element(statement.operands[1 + i], Type::kB32, high >> i & 1)};
    return DecodeVector(part);
  };
  return Together(half(0), half(1));
}

// An f32 FMA, in which op_sel_hi marks the sources that are f16.
Action DecodeMix(Statement& statement) {
  statement.RequireOperands(4);
  const u32 high = statement.TakeFlags("op_sel"), narrow = statement.TakeFlags("op_sel_hi");
  for (int i = 0; i < 3; ++i) {
    Operand& operand = statement.operands[1 + i];
    operand.widen = narrow >> i & 1;
    if (operand.widen) operand.SelectHalf(high >> i & 1);
  }
  const bool to_half = statement.mnemonic.ends_with("f16");
  if (to_half) statement.operands[0].SelectHalf(Contains(statement.mnemonic, "mixhi"));
  statement.mnemonic = to_half ? "fma_f16_f32" : "v_fma_f32";
  return Alone(DecodeVector(statement));
}

}  // namespace

void DefinePacked() {
  for (const char* stem : {"add_f32", "mul_f32", "fma_f32"}) DefinePair(stem, Type::kF32);
  for (const char* stem :
       {"add_f16", "mul_f16", "fma_f16", "fmac_f16", "min_f16", "max_f16", "min_num_f16",
        "max_num_f16", "minimum_f16", "maximum_f16", "minimum3_f16", "maximum3_f16"}) {
    DefinePair(stem, Type::kF16);
  }
  for (const char* stem :
       {"add_u16", "add_i16", "sub_u16", "sub_i16", "mul_lo_u16", "mad_u16", "mad_i16", "min_u16",
        "min_i16", "max_u16", "max_i16", "lshlrev_b16", "lshrrev_b16", "ashrrev_i16"}) {
    DefinePair(stem, Type::kB16);
  }
  Define("v_pk_mov_b32", DecodeMove);
  Define("v_fma_mix_f32 v_fma_mixlo_f16 v_fma_mixhi_f16", DecodeMix);
  Vector("fma_f16_f32", [](f32 a, f32 b, f32 c) -> f16 { return std::fma(a, b, c); });
}

}  // namespace amd
