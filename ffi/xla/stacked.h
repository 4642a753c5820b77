// Lets a CPU target read a layer's weights where they lie. XLA would copy the slice for each call.
#pragma once

#include <algorithm>

#include "core/call.h"
#include "core/error.h"

namespace jax_devops::xla {

// Each bit of the optional attribute `stacked` names an operand that has one more axis in front.
// One more operand, an int32 scalar, then picks from them all, and is clamped as by dynamic_slice.
// A dry run has no data, and picks the first.
inline void PickFromStacks(Call& call, bool has_data) {
  const int64_t stacked = call.Int("stacked", 0);
  if (stacked == 0) return;
  Require(!call.operands.empty() && call.operands.back().dtype == Dtype::kI32 &&
              call.operands.back().rank() == 0,
          "with attribute stacked, the last operand must be an int32 scalar");
  const int64_t index = has_data ? *static_cast<const int32_t*>(call.operands.back().data) : 0;
  call.operands.pop_back();
  const size_t count = std::min<size_t>(call.operands.size(), 63);
  Require(stacked >> count == 0, "attribute stacked must name only operands, got ", stacked);
  for (size_t i = 0; i < count; ++i) {
    if ((stacked >> i & 1) == 0) continue;
    Buffer& operand = call.operands[i];
    Require(operand.rank() > 0 && operand.dim(0) > 0,
            "a stacked operand must have a first axis to pick from, got shape ", operand.shape);
    const int64_t layer = std::clamp<int64_t>(index, 0, operand.dim(0) - 1);
    operand.shape = operand.after(0);
    if (layer > 0) operand.data = static_cast<char*>(operand.data) + layer * operand.bytes();
  }
}

}  // namespace jax_devops::xla
