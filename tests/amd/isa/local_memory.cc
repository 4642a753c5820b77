// LDS loads and stores, and the bank conflicts that they meet.
#include <algorithm>
#include <span>

#include "isa/transfer.h"
#include "machine/fault.h"
#include "machine/lds.h"

namespace amd {
namespace {

// The LDS serves a wave in phases, each as many lanes as fill its 4-byte banks once. Lanes conflict
// only within a phase, and only if they want different words of one bank.
struct Banking {
  int banks;
  int lanes_per_phase;
  bool interleaved;  // CDNA's 16-byte reads group lanes in fours that are not neighbours.

  Banking(const Architecture& architecture, int bytes, bool write) {
    banks = architecture.name == "gfx950" && !write && bytes >= 8 ? 64 : 32;
    lanes_per_phase = 4 * banks / std::bit_ceil<u32>(std::max(bytes, 4));
    interleaved = architecture.generation() == 9 && !write && bytes == 16;
  }

  int Phase(int lane) const {
    constexpr int kOf32Banks[] = {0, 1, 2, 3, 1, 0, 3, 2}, kOf64Banks[] = {0, 1, 1, 0, 1, 0, 0, 1};
    if (!interleaved) return lane / lanes_per_phase;
    return lane / 32 * 4 + (banks == 32 ? kOf32Banks : kOf64Banks)[lane % 32 / 4];
  }
};

// One address for each lane. The instructions with two addresses are two of these.
struct Access {
  int reg;
  u32 offset;
  Format format;
  Banking banking;
};

void CountConflicts(const Wave& wave, const Row& base, const Access& access) {
  std::vector<u64> words;  // Phase, bank and word, from the high bits down.
  ForEachLane(wave.exec(), [&](int lane) {
    const u32 address = base[lane] + access.offset;
    for (u64 word = address / 4; word <= (address + access.format.bytes - 1) / 4; ++word) {
      words.push_back(u64(access.banking.Phase(lane)) << 40 | word % access.banking.banks << 32 |
                      word);
    }
  });
  std::sort(words.begin(), words.end());
  int ways = 0;
  for (size_t i = 0; i < words.size(); ++i) {
    const bool same_bank = i > 0 && words[i] >> 32 == words[i - 1] >> 32;
    ways = same_bank ? ways + (words[i] != words[i - 1]) : 1;
    wave.counters->conflict_ways = std::max(wave.counters->conflict_ways, ways);
  }
}

void Load(Wave& wave, const Row& base, const Access& access) {
  LoadLanes(wave, access.reg, access.format, [&](int lane, auto size, void* to) {
    wave.lds->Read<size>(base[lane] + access.offset, to);
  });
}

void Store(Wave& wave, const Row& base, const Access& access) {
  StoreLanes(wave, access.reg, access.format, [&](int lane, auto size, const void* from) {
    wave.lds->Write<size>(base[lane] + access.offset, from);
  });
}

// `stride` is the unit of the two offsets in bytes, or 0 for an instruction with one address.
void DefineAccess(std::string_view names, Format format, bool write, int stride = 0) {
  Define(names, [=](Statement& statement) -> Action {
    const std::vector<Operand>& o = statement.operands;
    statement.RequireOperands(write && stride ? 3 : 2);
    const Banking banking(statement.context.architecture, format.bytes, write);
    std::vector<Access> accesses;
    for (int i = 0; i < (stride ? 2 : 1); ++i) {
      const u32 offset = stride ? stride * statement.TakeInteger(Join("offset", i))
                                : statement.TakeInteger("offset");
      accesses.push_back(
          {write ? o[1 + i].reg : o[0].reg + i * format.bytes / 4, offset, format, banking});
    }
    // A store to the same address twice keeps the first value.
    if (write && stride && accesses[0].offset == accesses[1].offset) accesses.pop_back();
    return [accesses, write, address = o[!write].reg](Wave& wave) {
      const Row base = wave.v[address];  // A load may overwrite it.
      for (const Access& access : accesses) {
        (write ? Store : Load)(wave, base, access);
        if (wave.counters) CountConflicts(wave, base, access);
      }
    };
  });
}

// CDNA 4: each lane reads four 16-bit values, and each 16 lanes transpose their 4 x 16 tile.
// The manual leaves the order of the lanes open; this is the one that Triton relies on.
Action DecodeTransposingLoad(Statement& statement) {
  statement.RequireOperands(2);
  const Access access = {statement.operands[0].reg,
                         u32(statement.TakeInteger("offset")),
                         {8},
                         Banking(statement.context.architecture, 8, false)};
  return [access, address = statement.operands[1].reg](Wave& wave) {
    if (wave.exec() != wave.all()) Fail("a transposing load needs all lanes active");
    const Row base = wave.v[address];
    u16 values[kMaxLanes * 4];
    for (int lane = 0; lane < kMaxLanes; ++lane) {
      if ((base[lane] + access.offset) % 8) Fail("misaligned transposing load");
      wave.lds->Read<8>(base[lane] + access.offset, &values[4 * lane]);
    }
    for (int lane = 0; lane < kMaxLanes; ++lane) {
      const u16* column = &values[lane / 16 * 64 + lane % 16];
      wave.v[access.reg][lane] = column[0] | u32{column[16]} << 16;
      wave.v[access.reg + 1][lane] = column[32] | u32{column[48]} << 16;
    }
    if (wave.counters) CountConflicts(wave, base, access);
  };
}

}  // namespace

void DefineLocalMemory() {
  for (const bool write : {false, true}) {
    const std::string legacy = write ? "ds_write" : "ds_read",
                      modern = write ? "ds_store" : "ds_load";
    for (const NamedFormat& named :
         write ? std::span<const NamedFormat>(kStoreFormats) : kLoadFormats) {
      DefineAccess(Spellings(legacy + "_", named), named.format, write);
      DefineAccess(Spellings(modern + "_", named), named.format, write);
    }
    for (const int bytes : {4, 8}) {
      const std::string size = Join("_b", 8 * bytes, " ");
      DefineAccess(legacy + "2" + size + modern + "_2addr" + size, {bytes}, write, bytes);
      DefineAccess(legacy + "2st64" + size + modern + "_2addr_stride64" + size, {bytes}, write,
                   64 * bytes);
    }
  }
  Define("ds_read_b64_tr_b16", DecodeTransposingLoad);
}

}  // namespace amd
