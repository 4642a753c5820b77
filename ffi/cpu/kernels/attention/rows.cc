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
          keys_,
          0};
  if (op_.causal) {
    const int64_t offset = op_.q_offset ? op_.q_offset[at(op_.kQOffset, 0)] : 0;
    row.limit = Clamp(query + offset + 1, 0, keys_);
  }
  if (op_.mask && op_.mask_column) {
    const uint8_t* mask = op_.mask + row.mask;
    while (row.limit >= kScan && AllEqual(mask + row.limit - kScan, 0)) row.limit -= kScan;
    while (row.limit > 0 && !mask[row.limit - 1]) --row.limit;
    while (row.clear + kScan <= row.limit && AllEqual(mask + row.clear, kAllTrue))
      row.clear += kScan;
    while (row.clear < row.limit && mask[row.clear]) ++row.clear;
    return row;
  }
  if (op_.mask && row.limit > 0 && !op_.mask[row.mask]) row.limit = 0;
  row.clear = row.limit;
  return row;
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention
