// Decodes the lane patterns of DPP. A row is 16 lanes, and a bank is 4 lanes of a row.
#include "isa/vector.h"
#include "machine/text.h"

namespace amd {
namespace {

// The lane that `lane` reads under a control with the argument n, or -1.
using Pattern = int (*)(int lane, int n);

constexpr std::pair<std::string_view, Pattern> kPatterns[] = {
    {"row_shl", [](int lane, int n) { return lane % 16 + n < 16 ? lane + n : -1; }},
    {"row_shr", [](int lane, int n) { return lane % 16 >= n ? lane - n : -1; }},
    {"row_ror", [](int lane, int n) { return (lane & ~15) | ((lane - n) & 15); }},
    {"row_mirror", [](int lane, int) { return lane ^ 15; }},
    {"row_half_mirror", [](int lane, int) { return lane ^ 7; }},
    {"row_xmask", [](int lane, int n) { return lane ^ n; }},
    {"row_share", [](int lane, int n) { return (lane & ~15) | n; }},
    {"row_newbcast", [](int lane, int n) { return (lane & ~15) | n; }},
    {"row_bcast", [](int lane, int n) { return n == 15     ? (lane & ~15) - 1
                                               : lane > 31 ? 31
                                                           : -1; }},
    {"wave_shl", [](int lane, int) { return lane < 63 ? lane + 1 : -1; }},
    {"wave_shr", [](int lane, int) { return lane - 1; }},
    {"wave_rol", [](int lane, int) { return (lane + 1) & 63; }},
    {"wave_ror", [](int lane, int) { return (lane - 1) & 63; }},
};

bool TakePattern(Statement& statement, Dpp& dpp) {
  for (const auto& [name, group] : {std::pair{"quad_perm", 4}, {"dpp8", 8}}) {
    const auto list = statement.Take(name);
    if (!list) continue;
    const std::vector<int> order = ParseList(*list);
    for (int lane = 0; lane < kMaxLanes; ++lane)
      dpp.from[lane] = (lane & -group) + order.at(lane % group);
    dpp.zero_if_invalid = group == 8;
    return true;
  }
  for (const auto& [name, pattern] : kPatterns) {
    const auto argument = statement.Take(name);
    if (!argument) continue;
    const int n = argument->empty() ? 0 : ParseInteger(*argument);
    for (int lane = 0; lane < kMaxLanes; ++lane) dpp.from[lane] = pattern(lane, n);
    return true;
  }
  return false;
}

}  // namespace

std::shared_ptr<const Dpp> TakeDpp(Statement& statement) {
  Dpp dpp{};
  if (!TakePattern(statement, dpp)) return nullptr;
  const u64 rows = statement.TakeInteger("row_mask", 15),
            banks = statement.TakeInteger("bank_mask", 15);
  for (int lane = 0; lane < kMaxLanes; ++lane) {
    dpp.enabled |= (rows >> lane / 16 & banks >> lane / 4 % 4 & 1) << lane;
  }
  dpp.zero_if_invalid |= statement.Take("bound_ctrl").has_value();
  dpp.fetch_inactive = statement.TakeInteger("fi");
  return std::make_shared<Dpp>(dpp);
}

}  // namespace amd
