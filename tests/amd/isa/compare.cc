// Vector comparisons. v_cmpx also writes EXEC, and from RDNA on nothing else.
#include "isa/arithmetic.h"
#include "isa/vector.h"
#include "machine/fault.h"

namespace amd {
namespace {

// The bit of v_cmp_class's mask that stands for this value.
template <class T>
int Class(T value) {
  constexpr int kFraction = sizeof(T) == 2 ? 10 : sizeof(T) == 4 ? 23 : 52;
  constexpr u64 kSign = u64{1} << (kBits<T> - 1), kNormal = u64{1} << kFraction;
  constexpr u64 kInfinity = kSign - kNormal;
  const u64 size = ToBits(value) & ~kSign;
  if (size > kInfinity) return size >> (kFraction - 1) & 1;
  const int rank = size == 0 ? 0 : size < kNormal ? 1 : size < kInfinity ? 2 : 3;
  return ToBits(value) & kSign ? 5 - rank : 6 + rank;
}

// Defines v_cmp_<name> and v_cmpx_<name> as `definition`, with `extra` as last operands.
void DefineComparison(const std::string& name, const std::string& definition,
                      const std::vector<Operand>& extra) {
  for (const bool writes_exec : {false, true}) {
    Define((writes_exec ? "v_cmpx_" : "v_cmp_") + name, [=](Statement& statement) {
      std::vector<Operand>& operands = statement.operands;
      if (writes_exec && operands.size() == 2) operands.insert(operands.begin(), Operand());
      operands.insert(operands.end(), extra.begin(), extra.end());
      statement.mnemonic = definition;
      VectorInstruction instruction = DecodeVector(statement);
      instruction.writes_exec = writes_exec;
      return Alone(instruction);
    });
  }
}

template <class T>
void DefineComparesOf(const std::string& type) {
  Vector("compare_" + type, [](T a, T b, u32 relations) { return Holds(a, b, relations); });
  for (const auto& [name, relations] : kComparisons) {
    DefineComparison(Join(name, "_", type), "compare_" + type, {Operand::Constant(relations)});
  }
  if constexpr (!std::is_integral_v<T>) {
    Vector("classify_" + type, [](T a, u32 classes) { return (classes >> Class(a) & 1) != 0; });
    DefineComparison("class_" + type, "classify_" + type, {});
  }
}

}  // namespace

void DefineCompares() {
  DefineComparesOf<i16>("i16");
  DefineComparesOf<u16>("u16");
  DefineComparesOf<i32>("i32");
  DefineComparesOf<u32>("u32");
  DefineComparesOf<i64>("i64");
  DefineComparesOf<u64>("u64");
  DefineComparesOf<f16>("f16");
  DefineComparesOf<f32>("f32");
  DefineComparesOf<f64>("f64");
}

}  // namespace amd
