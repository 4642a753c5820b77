#include "cpu/kernels/attention/rows.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention {
namespace {

// Masks are scanned this many bytes at a time.
constexpr int kWords = 4, kScan = 8 * kWords;
constexpr uint64_t kAllTrue = 0x0101010101010101;

bool AllEqual(const uint8_t* mask, uint64_t expected) {
  uint64_t words[kWords], difference = 0;
  __builtin_memcpy(words, mask, kScan);
  for (const uint64_t word : words) difference |= word ^ expected;
  return difference == 0;
}

// The first key from `key` on whose mask is not `value`, or `limit`.
JAX_DEVOPS_SIMD int64_t EndOfRun(const uint8_t* mask, int64_t key, int64_t limit, bool value) {
  while (key + kScan <= limit && AllEqual(mask + key, value ? kAllTrue : 0)) key += kScan;
  while (key < limit && (mask[key] != 0) == value) ++key;
  return key;
}

}  // namespace

Row Head::At(int64_t index) const {
  const int64_t query = group_ == 1 ? index : index / group_, member = index - query * group_;
  const auto at = [&](int array, int64_t stride) {
    return start_[array] + member * step_[array] + query * stride;
  };
  Row row{at(op_.kQ, op_.q_row),
          at(op_.kOut, op_.out_row),
          at(op_.kLse, 1),
          at(op_.kBias, op_.bias_row),
          at(op_.kMask, op_.mask_row),
          Reach(member, query, query),
          0};
  row.clear = row.keys.limit;
  if (op_.mask && op_.mask_column) {
    const uint8_t* mask = op_.mask + row.mask;
    auto [start, limit] = row.keys;
    while (start + kScan <= limit && AllEqual(mask + limit - kScan, 0)) limit -= kScan;
    while (start < limit && !mask[limit - 1]) --limit;
    start = EndOfRun(mask, start, limit, false);
    row.keys = {start, limit};
    row.clear = EndOfRun(mask, start, limit, true);
  }
  if (row.keys.empty() || (op_.mask && !op_.mask_column && !op_.mask[row.mask]))
    row.keys = {}, row.clear = 0;
  return row;
}

Span Head::Reach() const {
  Span all{};
  for (int64_t member = 0; member < (step_[op_.kQOffset] ? group_ : 1); ++member)
    all = all | Reach(member, 0, op_.queries - 1);
  return all.empty() ? Span{} : all;
}

Span Head::Reach(int64_t member, int64_t first, int64_t last) const {
  const int64_t at = start_[op_.kQOffset] + member * step_[op_.kQOffset];
  const int64_t offset = op_.q_offset ? op_.q_offset[at] : 0;
  return Span{first + offset - op_.left, last + offset + op_.right + 1} & Span{0, keys_};
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention
