// Decodes the operands and modifiers that vector ALU instructions share.
#include <unordered_map>

#include "isa/vector.h"
#include "machine/text.h"

namespace amd {
namespace {

using Unused = VectorInstruction::Unused;

std::unordered_map<std::string, const VectorSemantics*> definitions;

const VectorSemantics& Find(const std::string& name) {
  const auto found = definitions.find(name);
  if (found == definitions.end()) Fail("unknown instruction ", name);
  return *found->second;
}

// Spells out the operands that an encoding implies.
void AddImplicitOperands(Statement& statement, const VectorSemantics& semantics) {
  const std::string& name = statement.mnemonic;
  std::vector<Operand>& operands = statement.operands;
  const size_t wanted = (semantics.result != Type::kNone) + semantics.flag + semantics.source_count;
  if (name.starts_with("v_bitop3")) {
    operands.push_back(Operand::Constant(statement.TakeInteger("bitop3")));
  } else if (Contains(name, "mac_")) {
    operands.push_back(operands.at(0));
  } else if (operands.size() < wanted &&
             semantics.sources[semantics.source_count - 1] == Type::kMask) {
    operands.push_back(Operand::Scalar(kVcc));
    operands.back().count = statement.context.architecture.lanes() / 32;
  }
  statement.RequireOperands(wanted);
}

bool TakeSelect(Statement& statement, std::string_view modifier, Operand& operand) {
  auto select = statement.Take(modifier);
  if (!select) return false;
  if (*select == "DWORD") return true;
  operand.width = TakePrefix(*select, "BYTE_") ? 8 : 16;
  TakePrefix(*select, "WORD_");
  operand.shift = operand.width * ParseInteger(*select);
  return true;
}

// On CDNA the 16-bit instructions that GCN already had clear the high half; the others keep it.
bool KeepsHighHalf(const Statement& statement, const VectorSemantics& semantics) {
  const std::string& name = statement.mnemonic;
  if (statement.generation() > 9) return true;
  if (Contains(name, "legacy")) return false;
  return semantics.source_count >= 3 || name == "v_add_i16" || name == "v_sub_i16";
}

void TakeFields(Statement& statement, VectorInstruction& instruction) {
  const VectorSemantics& semantics = *instruction.semantics;
  const u32 high = statement.TakeFlags("op_sel");
  // The truth table of v_bitop3 and the addend of v_fmac have no flag.
  int flags = std::min(semantics.source_count, 3);
  if (Contains(statement.mnemonic, "mac_") && high) Fail("unknown modifier op_sel");
  if (semantics.sources[flags - 1] == Type::kMask) --flags;
  for (int i = 0; i < flags; ++i) {
    if (high >> i & 1) instruction.in[i].SelectHalf(true);
  }
  TakeSelect(statement, "src0_sel", instruction.in[0]);
  TakeSelect(statement, "src1_sel", instruction.in[1]);
  if (TakeSelect(statement, "dst_sel", instruction.out)) {
    const auto unused = statement.Take("dst_unused");
    if (unused == "UNUSED_SEXT") instruction.unused = Unused::kSignExtend;
    if (unused == "UNUSED_PRESERVE") instruction.unused = Unused::kPreserve;
  } else if (instruction.out.is_vector() && Bits(semantics.result) == 16) {
    if (high >> flags & 1) instruction.out.SelectHalf(true);
    if (instruction.out.width == 16 || KeepsHighHalf(statement, semantics)) {
      instruction.out.width = 16;
      instruction.unused = Unused::kPreserve;
    }
  }
}

}  // namespace

VectorInstruction DecodeVector(Statement& statement) {
  VectorInstruction instruction{};
  const VectorSemantics* semantics = &Find(statement.mnemonic);
  const Type result = semantics->result;
  if (result == Type::kF16 || result == Type::kF32 || result == Type::kF64) {
    instruction.clamp = statement.Take("clamp").has_value();
  } else if (statement.Take("clamp")) {
    // On integers it saturates, which needs a definition of its own.
    semantics = &Find(statement.mnemonic + "_clamp");
  }
  instruction.semantics = semantics;
  AddImplicitOperands(statement, *semantics);
  auto operand = statement.operands.begin();
  if (result != Type::kNone) instruction.out = operand++->As(result);
  if (semantics->flag) instruction.flag = *operand++;
  for (int i = 0; i < semantics->source_count; ++i) {
    instruction.in[i] = operand++->As(semantics->sources[i]);
  }
  TakeFields(statement, instruction);
  instruction.dpp = TakeDpp(statement);
  return instruction;
}

void DefineVector(std::string_view names, const VectorSemantics& semantics) {
  Define(names, [](Statement& statement) { return Alone(DecodeVector(statement)); });
  while (!names.empty()) definitions.emplace(TakeUntil(names, " "), &semantics);
}

}  // namespace amd
