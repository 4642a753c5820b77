// Instructions that move data between lanes, or depend on a lane's number.
#include "isa/vector.h"
#include "machine/text.h"

namespace amd {
namespace {

using Operands = std::vector<Operand>;

u32 Read(const Wave& wave, const Operand& operand, int lane) {
  return operand.is_vector() ? wave.v[operand.reg][lane] : operand.Uniform(wave);
}

void DefineWhole(std::string_view name, size_t count, void (*run)(Wave&, const Operands&)) {
  Define(name, [=](Statement& statement) -> Action {
    statement.RequireOperands(count);
    for (Operand& operand : statement.operands) operand = operand.As(Type::kB32);
    return [run, operands = statement.operands](Wave& wave) { run(wave, operands); };
  });
}

// Each active lane reads `in` from the lane that `from` names; an inactive one gives 0.
template <class From>
Action Gather(Operand out, Operand in, From from) {
  return [=](Wave& wave) {
    const u64 exec = wave.exec();
    Row result;
    for (int lane = 0; lane < wave.lanes; ++lane) {
      const int source = from(wave, lane) & (wave.lanes - 1);
      result[lane] = exec >> source & 1 ? wave.v[in.reg][source] : 0;
    }
    Merge(wave.v[out.reg], result, exec);
  };
}

Action DecodeBackwardPermute(Statement& statement) {
  statement.RequireOperands(3);
  const Operands& o = statement.operands;
  return Gather(o[0], o[2],
                [reg = o[1].reg, offset = statement.TakeInteger("offset")](
                    const Wave& wave, int lane) { return (wave.v[reg][lane] + offset) / 4; });
}

// The lane that `lane` reads under a pattern such as swizzle(SWAP,4).
int Swizzle(std::string_view pattern, int lane) {
  TakePrefix(pattern, "swizzle(");
  TakeSuffix(pattern, ")");
  const std::string_view mode = TakeUntil(pattern, ",");
  if (mode == "BITMASK_PERM") {
    for (int bit = 0; bit < 5; ++bit) {
      const char rule = pattern.at(5 - bit);
      if (rule == '0' || rule == '1') lane &= ~(1 << bit);
      if (rule == 'i' || rule == '1') lane ^= 1 << bit;
    }
    return lane;
  }
  const std::vector<int> n = ParseList(pattern);
  if (mode == "SWAP") return lane ^ n.at(0);
  if (mode == "REVERSE") return lane ^ (n.at(0) - 1);
  if (mode == "BROADCAST") return (lane & -n.at(0)) | n.at(1);
  if (mode == "QUAD_PERM") return (lane & -4) | n.at(lane % 4);
  Fail("unknown modifier ", mode);
}

Action DecodeSwizzle(Statement& statement) {
  statement.RequireOperands(2);
  const std::string_view pattern = statement.Take("offset").value_or("BROADCAST,32,0");
  std::array<u8, kMaxLanes> from;
  for (int lane = 0; lane < kMaxLanes; ++lane) from[lane] = Swizzle(pattern, lane);
  return Gather(statement.operands[0], statement.operands[1],
                [from](const Wave&, int lane) { return from[lane]; });
}

// Any permutation within a row of 16 lanes, or from the neighbouring row.
Action DecodePermlane(Statement& statement) {
  statement.RequireOperands(4);
  for (Operand& operand : statement.operands) operand = operand.As(Type::kB32);
  const int across = Contains(statement.mnemonic, "x16") ? 16 : 0;
  const u32 flags = statement.TakeFlags("op_sel");
  const bool fetch_inactive = flags & 1, zero_if_inactive = flags & 2;
  return [=, o = statement.operands](Wave& wave) {
    const u64 selectors = Read(wave, o[2], 0) | u64{Read(wave, o[3], 0)} << 32, exec = wave.exec();
    const Row in = wave.v[o[1].reg];
    ForEachLane(exec, [&](int lane) {
      const int from = ((lane & ~15) ^ across) | (selectors >> 4 * (lane % 16) & 15);
      const bool valid = fetch_inactive || (exec >> from & 1);
      if (valid || zero_if_inactive) wave.v[o[0].reg][lane] = valid ? in[from] : 0;
    });
  };
}

// Swaps the odd groups of lanes of the first register with the even groups of the second.
template <int kGroup>
void SwapGroups(Wave& wave, const Operands& o) {
  if (wave.exec() != wave.all()) Fail("a swap between rows is modelled only with all lanes active");
  for (int lane = 0; lane < wave.lanes; ++lane) {
    if (lane & kGroup) std::swap(wave.v[o[0].reg][lane], wave.v[o[1].reg][lane - kGroup]);
  }
}

void Swap(Wave& wave, const Operands& o) {
  const u32 field = ~0u >> (32 - o[0].width);
  ForEachLane(wave.exec(), [&](int lane) {
    u32 &a = wave.v[o[0].reg][lane], &b = wave.v[o[1].reg][lane];
    const u32 difference = (a >> o[0].shift ^ b >> o[1].shift) & field;
    a ^= difference << o[0].shift;
    b ^= difference << o[1].shift;
  });
}

// Counts the bits of one half of a mask that lie below the lane.
template <int kFirstLane>
void CountBelow(Wave& wave, const Operands& o) {
  ForEachLane(wave.exec(), [&](int lane) {
    const u32 below = ((u64{1} << lane) - 1) >> kFirstLane;
    wave.v[o[0].reg][lane] = std::popcount(Read(wave, o[1], lane) & below) + Read(wave, o[2], lane);
  });
}

}  // namespace

void DefineCrossLane() {
  DefineWhole("v_readfirstlane_b32", 2, [](Wave& wave, const Operands& o) {
    o[0].SetUniform(wave, Read(wave, o[1], std::countr_zero(wave.exec()) % 64));
  });
  DefineWhole("v_readlane_b32", 3, [](Wave& wave, const Operands& o) {
    o[0].SetUniform(wave, Read(wave, o[1], o[2].Uniform(wave) % wave.lanes));
  });
  DefineWhole("v_writelane_b32", 3, [](Wave& wave, const Operands& o) {
    wave.v[o[0].reg][o[2].Uniform(wave) % wave.lanes] = o[1].Uniform(wave);
  });
  DefineWhole("v_mbcnt_lo_u32_b32", 3, CountBelow<0>);
  DefineWhole("v_mbcnt_hi_u32_b32", 3, CountBelow<32>);
  DefineWhole("v_swap_b32 v_swap_b16", 2, Swap);
  DefineWhole("v_permlane16_swap_b32", 2, SwapGroups<16>);
  DefineWhole("v_permlane32_swap_b32", 2, SwapGroups<32>);
  Define("v_permlane16_b32 v_permlanex16_b32", DecodePermlane);
  Define("ds_bpermute_b32", DecodeBackwardPermute);
  Define("ds_swizzle_b32", DecodeSwizzle);
}

}  // namespace amd
