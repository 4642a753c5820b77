// The vector ALU. An instruction is defined by a function of one lane's values, as in
//
//   Vector("v_add_f32", [](f32 a, f32 b) { return a + b; });
//
// Its signature gives the operands' types; a bool is a lane's bit in a mask. Modifiers, SDWA, DPP
// and EXEC are applied around it, once for all instructions.
#pragma once

#include <memory>
#include <utility>

#include "isa/table.h"

namespace amd {

inline constexpr int kMaxSources = 4;

// The low and high words of a value in every lane.
struct LanesIn {
  const u32 *low, *high;
};
struct LanesOut {
  u32 *low, *high, *flag;
};

struct VectorSemantics {
  void (*run)(const LanesIn* sources, LanesOut out, int lanes);
  Type result;
  bool flag;
  int source_count;
  std::array<Type, kMaxSources> sources;
};

// Data-parallel primitives: the first source comes from another lane.
struct Dpp {
  std::array<int, kMaxLanes> from;  // Negative where no lane is in range.
  u64 enabled;
  bool zero_if_invalid;
  bool fetch_inactive;
};

// Null if the statement has no DPP control.
std::shared_ptr<const Dpp> TakeDpp(Statement& statement);

struct VectorInstruction {
  // What happens to the bits of the destination that a narrow result does not cover.
  enum class Unused : u8 { kZero, kSignExtend, kPreserve };

  const VectorSemantics* semantics;
  Operand out, flag;
  std::array<Operand, kMaxSources> in;
  Unused unused = Unused::kZero;
  bool writes_exec = false;
  bool clamp = false;
  std::shared_ptr<const Dpp> dpp;
};

// Decodes a statement whose mnemonic was defined by Vector.
VectorInstruction DecodeVector(Statement& statement);

Action Alone(const VectorInstruction& instruction);
// Both read their sources before either writes: dual issue, and the halves of packed math.
Action Together(const VectorInstruction& first, const VectorInstruction& second);

void DefineVector(std::string_view names, const VectorSemantics& semantics);

// Copies the lanes of `mask`.
void Merge(Row& to, const Row& from, u64 mask);

template <class T>
T LaneValue(LanesIn in, int lane) {
  if constexpr (sizeof(T) == 8) {
    return FromBits<T>(in.low[lane] | u64{in.high[lane]} << 32);
  } else {
    return FromBits<T>(in.low[lane]);
  }
}

template <class T>
void SetLane(LanesOut out, int lane, T value) {
  if constexpr (std::is_same_v<T, bool>) {
    out.flag[lane] = value;
  } else if constexpr (Outputs<T>::kFlag) {
    SetLane(out, lane, value.value);
    SetLane(out, lane, value.flag);
  } else {
    out.low[lane] = ToBits(value);
    if constexpr (sizeof(T) == 8) out.high[lane] = ToBits(value) >> 32;
  }
}

template <class F, class... A, size_t... kI>
[[gnu::flatten]] void RunLanes(const LanesIn* sources, LanesOut out, int lanes,
                               std::index_sequence<kI...>) {
  const LanesIn in[] = {sources[kI]...};
  // A destination is a source's very row or none of it, so lanes are independent.
#pragma GCC ivdep
  for (int lane = 0; lane < (lanes & -32); ++lane) {
    SetLane(out, lane, F{}(LaneValue<A>(in[kI], lane)...));
  }
}

template <class F, class R, class... A>
constexpr VectorSemantics DescribeVector(R (*)(A...)) {
  const auto run = [](const LanesIn* sources, LanesOut out, int lanes) {
    RunLanes<F, A...>(sources, out, lanes, std::index_sequence_for<A...>());
  };
  return {run, Outputs<R>::kValue, Outputs<R>::kFlag, sizeof...(A), {TypeOf<A>()...}};
}

template <class F>
void Vector(std::string_view names, F) {
  static constexpr VectorSemantics kSemantics = DescribeVector<F>(decltype(+F{}){});
  DefineVector(names, kSemantics);
}

}  // namespace amd
