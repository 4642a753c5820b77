// Runs a vector ALU instruction: fetches its sources, applies its definition, stores the result.
#include "isa/arithmetic.h"
#include "isa/vector.h"

namespace amd {
namespace {

using Unused = VectorInstruction::Unused;

struct Wide {
  Row low, high;
};

struct Result : Wide {
  Row flag;
  u64 mask;  // The lanes to write.
};

constexpr std::array<u32, 32> kLaneBit = [] {
  std::array<u32, 32> bits;
  for (int lane = 0; lane < 32; ++lane) bits[lane] = 1u << lane;
  return bits;
}();

// Calls body(lane, its bit of the mask) in loops that vectorize.
template <class Body>
void WithMask(u64 mask, Body body) {
  const u32 low = mask, high = mask >> 32;
  for (int lane = 0; lane < 32; ++lane) body(lane, (low & kLaneBit[lane]) != 0);
  for (int lane = 0; lane < 32; ++lane) body(lane + 32, (high & kLaneBit[lane]) != 0);
}

u64 ToMask(const Row& flags, int lanes) {
  u64 mask = 0;
  for (int first = 0; first < lanes; first += 32) {
    u32 word = 0;
    for (int lane = 0; lane < 32; ++lane) word |= -flags[first + lane] & kLaneBit[lane];
    mask |= u64{word} << first;
  }
  return mask;
}

bool IsModified(const Operand& in) { return in.width < 32 || in.widen || in.abs || in.neg; }

LanesIn Modify(const Operand& in, LanesIn raw, Wide& spare) {
  const bool wide = Bits(in.type) == 64;
  const u32* from = wide ? raw.high : raw.low;
  Row& to = wide ? spare.high : spare.low;
  const int up = 32 - in.shift - in.width, down = 32 - in.width;
  const u32 kept = in.sign_extend ? ~0u : ~0u >> down;
#pragma GCC ivdep
  for (int lane = 0; lane < kMaxLanes; ++lane) to[lane] = i32(from[lane] << up) >> down & kept;
  if (in.widen) {
    for (u32& word : to) word = ToBits<f32>(FromBits<f16>(word));
  }
  if (in.abs || in.neg) {
    const u32 sign = Bits(in.type) == 16 ? 0x8000 : 0x80000000;
    const u32 clear = in.abs ? sign : 0, flip = in.neg ? sign : 0;
    for (u32& word : to) word = (word & ~clear) ^ flip;
  }
  (wide ? raw.high : raw.low) = to.data();
  return raw;
}

LanesIn Fetch(const Wave& wave, const Operand& in, Wide& spare) {
  if (in.is_vector()) return {wave.v[in.reg].data(), wave.v[in.reg + (in.count > 1)].data()};
  const u64 value = in.Uniform(wave);
  if (in.type == Type::kMask) {
    WithMask(value, [&](int lane, bool set) { spare.low[lane] = set; });
  } else {
    spare.low.fill(value);
    if (Bits(in.type) == 64) spare.high.fill(value >> 32);
  }
  return {spare.low.data(), spare.high.data()};
}

// Also removes from `mask` the lanes that DPP disables.
LanesIn Permute(const Dpp& dpp, LanesIn raw, Wide& spare, u64& mask) {
  const u64 readable = dpp.fetch_inactive ? ~u64{0} : mask;
  mask &= dpp.enabled;
  for (int lane = 0; lane < kMaxLanes; ++lane) {
    const int from = dpp.from[lane];
    const bool valid = from >= 0 && (readable >> from & 1);
    spare.low[lane] = valid ? raw.low[from] : 0;
    spare.high[lane] = valid ? raw.high[from] : 0;
    if (!valid && !dpp.zero_if_invalid) mask &= ~(u64{1} << lane);
  }
  return {spare.low.data(), spare.high.data()};
}

// Returns the lanes that are to be written.
u64 Run(const Wave& wave, const VectorInstruction& instruction, LanesOut out) {
  Wide spare[kMaxSources];
  LanesIn sources[kMaxSources];
  u64 mask = wave.exec();
  for (int i = 0; i < instruction.semantics->source_count; ++i) {
    const Operand& in = instruction.in[i];
    sources[i] = Fetch(wave, in, spare[i]);
    if (i == 0 && instruction.dpp)
      sources[0] = Permute(*instruction.dpp, sources[0], spare[0], mask);
    if (IsModified(in)) sources[i] = Modify(in, sources[i], spare[i]);
  }
  instruction.semantics->run(sources, out, wave.lanes);
  return mask;
}

template <class T>
void Clamp(Result& result, int lanes) {
  const LanesOut out = {result.low.data(), result.high.data(), nullptr};
  for (int lane = 0; lane < lanes; ++lane) {
    const auto value = +LaneValue<T>({out.low, out.high}, lane);
    SetLane<T>(out, lane, value > 1 ? 1 : value > 0 ? value : 0);
  }
}

void Compute(const Wave& wave, const VectorInstruction& instruction, Result& result) {
  result.mask = Run(wave, instruction, {result.low.data(), result.high.data(), result.flag.data()});
  if (!instruction.clamp) return;
  const Type type = instruction.out.type;
  if (type == Type::kF16) Clamp<f16>(result, wave.lanes);
  if (type == Type::kF32) Clamp<f32>(result, wave.lanes);
  if (type == Type::kF64) Clamp<f64>(result, wave.lanes);
}

void Commit(Wave& wave, const VectorInstruction& instruction, Result& result) {
  const Operand& out = instruction.out;
  if (out.is_vector()) {
    Row& row = wave.v[out.reg];
    if (out.width < 32) {
      const int up = 32 - out.width, down = up - out.shift;
      const u32 field = ~0u >> up << out.shift;
      const u32 fresh = instruction.unused == Unused::kSignExtend ? ~0u : field;
      const u32 old = instruction.unused == Unused::kPreserve ? ~field : 0;
      for (int lane = 0; lane < kMaxLanes; ++lane) {
        result.low[lane] = (i32(result.low[lane] << up) >> down & fresh) | (row[lane] & old);
      }
    }
    Merge(row, result.low, result.mask);
    if (Bits(out.type) == 64) Merge(wave.v[out.reg + 1], result.high, result.mask);
  } else {
    // RDNA 4's scalar floating point shares these definitions.
    out.SetUniform(wave, result.low[0]);
  }
  if (instruction.semantics->flag) {
    const u64 flags = ToMask(result.flag, wave.lanes) & result.mask;
    instruction.flag.SetUniform(wave, flags);
    if (instruction.writes_exec) wave.SetMask(kExec, flags);
  }
}

}  // namespace

void Merge(Row& __restrict to, const Row& __restrict from, u64 mask) {
  WithMask(mask, [&](int lane, bool set) { to[lane] ^= (to[lane] ^ from[lane]) & -u32{set}; });
}

Action Alone(const VectorInstruction& instruction) {
  const Operand& out = instruction.out;
  const bool plain = out.is_vector() && out.width == 32 && !instruction.semantics->flag &&
                     !instruction.clamp && !instruction.dpp;
  return [instruction, plain](Wave& wave) {
    if (plain && wave.exec() == wave.all()) {
      Row* rows = &wave.v[instruction.out.reg];
      Run(wave, instruction, {rows[0].data(), rows[instruction.out.count > 1].data(), nullptr});
      return;
    }
    Result result;
    Compute(wave, instruction, result);
    Commit(wave, instruction, result);
  };
}

Action Together(const VectorInstruction& first, const VectorInstruction& second) {
  return [first, second](Wave& wave) {
    Result results[2];
    Compute(wave, first, results[0]);
    Compute(wave, second, results[1]);
    Commit(wave, first, results[0]);
    Commit(wave, second, results[1]);
  };
}

}  // namespace amd
