// Each query's peak, total and delta, by an online softmax. Lanes tally their own columns, and meet
// only at the end.
#pragma once

#include "gpu/kernels/attention/sums.h"

namespace jax_devops::gpu::attention {

struct Statistics {
  float peak, total, delta;
};

template <class T, Blocking B>
class Tally {
 public:
  using Tile = Scores<T, B>;

  JAX_DEVOPS_DEVICE void Add(Tile& scores, Tile& dp) {
    Unrolled<Tile::kRows>([&](int r) {
      Row& row = rows_[r];
      float peak = row.peak, total = 0, weighted = 0;
      Unrolled<Tile::kColumns>([&](int c) { peak = MaxNumber(peak, scores(r, c)); });
      Unrolled<Tile::kColumns>([&](int c) {
        const float weight = FastExp(scores(r, c) - peak);
        total += weight;
        weighted = weight == 0 ? weighted : Fma(weight, dp(r, c), weighted);
      });
      const float decay = FastExp(row.peak - peak);
      row = {peak, Fma(row.total, decay, total), Fma(row.weighted, decay, weighted)};
    });
  }

  // Those of the lane's row r. All lanes must take part.
  JAX_DEVOPS_DEVICE Statistics Of(int r) const {
    const Row& row = rows_[r];
    const float peak =
        tile::ReduceRow<T>(row.peak, [](float a, float b) { return MaxNumber(a, b); });
    const float decay = FastExp(row.peak - peak);
    const auto sum = [&](float own) {
      return tile::ReduceRow<T>(own * decay, [](float a, float b) { return a + b; });
    };
    const float total = sum(row.total), weighted = sum(row.weighted);
    return {peak, total, total == 0 ? 0 : weighted / total};
  }

 private:
  struct Row {
    // Not -inf, which would make the weight of an unseen key NaN.
    float peak = -__FLT_MAX__, total = 0, weighted = 0;
  };
  Row rows_[Tile::kRows];
};

}  // namespace jax_devops::gpu::attention
