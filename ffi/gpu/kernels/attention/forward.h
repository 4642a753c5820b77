// The forward pass over a range of keys, with a softmax that rescales its sums as maxima grow.
#pragma once

#include "gpu/kernels/attention/example.h"
#include "gpu/kernels/attention/terms.h"

namespace jax_devops::gpu::attention {

// `Rows` describes the block's rows: `count` of them, in the order of their Query(row), with
// Q(row), Bias(row) and Mask(row) as offsets from the example's own.
template <class T, Blocking B>
struct Forward {
  static constexpr int kRows = Scores<T, B>::kRows;
  const Scaling& scaling;
  Results<T, B> results{};
  float maximum[kRows] = {}, total[kRows] = {};

  template <class Rows>
  JAX_DEVOPS_DEVICE void Run(const Inputs& op, const Example<T>& example, const Rows& rows,
                             int begin, int end, bool aligned) {
    const WaveTile<B> wave_tile;
    const Matrix<T> k{example.k, op.k_row, op.head_dim};
    const Matrix<T> v{example.v, op.v_row, op.value_dim};
    // Not -inf, which would make the weight of an unseen key NaN.
    Unrolled<kRows>([&](int r) { maximum[r] = -__FLT_MAX__; });
    if (begin >= end) return;

    // Every row sees the keys in this range.
    const int plain_from = example.FirstKey(rows.Query(rows.count - 1));
    const int plain_to = example.KeysEnd(rows.Query(0));

    OwnedRows<T, B, 0> q;
    q.Load([&](int row) { return example.q + rows.Q(row); }, rows.count, k.features, aligned);
    const Matrix<T> streamed[] = {k, v};
    Pipeline<T, B> pipeline{streamed, end, aligned};
    pipeline.Request(0, begin);
#if defined(__gfx90a__)  // It has no scalar registers left for a softcap.
    const Softcap<float> softcap{Unpacked(scaling.softcap.limit), Unpacked(scaling.softcap.rate)};
    const auto capped = [&](float score) { return Unpacked(Cap(score, softcap).score); };
#else
    const auto capped = [&](float score) { return Cap(score, scaling.softcap).score; };
#endif
#pragma nounroll
    for (int first = begin; first < end; first += B.tile) {
      const int key = first + wave_tile.streamed;
      const auto& keys = pipeline.Receive(0, first);
      pipeline.Request(1, first);
      Scores<T, B> scores = Score(q, keys, k.features);

      if (scaling.scales_first) {
        scores.ForEach([&](float& score, int, int) { score *= scaling.first; });
        if (scaling.softcap.limit > 0)
          scores.ForEach([&](float& score, int, int) { score = capped(score); });
      }
      if (op.bias || op.mask || key < plain_from || key + wave_tile.kStreamed > plain_to) {
        ApplyTerms(scores, [&](int r, int offset) {
          // Rows beyond the last repeat it, so that their addresses are valid.
          const int row = Min(RowInBlock<T, B>(r, first), rows.count - 1), column = key + offset;
          const auto line = [&](const void* array, int64_t start, bool per_key) {
            // A column that broadcasts is a row that ends after one key.
            return Line{array, start, 1, column, per_key ? example.length : 1};
          };
          return RowTerms{line(op.bias, example.bias_at + rows.Bias(row), op.bias_column),
                          line(op.mask, example.mask_at + rows.Mask(row), op.mask_column),
                          op.bias_dtype == Dtype::kF32, example.FirstKey(rows.Query(row)) - column,
                          example.KeysEnd(rows.Query(row)) - column};
        });
      }
      Rescale(scores);

      const auto& values = pipeline.Receive(1, first);
      if (first + B.tile < end) pipeline.Request(0, first + B.tile);
      Weigh(scores);
      results.Add(scores, values);
    }
    Unrolled<kRows>([&](int r) {
      total[r] = tile::ReduceRow<T>(total[r], [](float a, float b) { return a + b; });
    });
  }

  // Stores the lane's part of the first `rows` rows, each at `row_at(row)`, and hands their
  // statistics to `record(row, maximum, total)`.
  template <class RowAt, class Record>
  JAX_DEVOPS_DEVICE void Store(int rows, int features, bool aligned, RowAt row_at, Record record) {
    const WaveTile<B> wave_tile;
    results.ForEachRow([&](const auto& sums, int r) {
      const int row = wave_tile.row + results.Row(r);
      if (row >= rows) return;
      const float weights = total[r], factor = FastReciprocal(weights);
      results.Store(sums, row_at(row), features, aligned,
                    [=](float sum) { return weights == 0 ? 0 : sum * factor; });
      if (wave_tile.feature == 0 && results.Leads())
        record(row, maximum[r] * scaling.unit, weights);
    });
  }

 private:
  // A row's maximum may lag until a weight would pass 2^kSlack. After the first tile that is rare,
  // so most steps skip the exchanges between lanes and the rescaling of every sum.
  static constexpr float kSlack = 4;

  JAX_DEVOPS_DEVICE void Rescale(Scores<T, B>& scores) {
    float highest[kRows];
    Unrolled<kRows>([&](int r) { highest[r] = maximum[r]; });
    scores.ForEach([&](float score, int r, int) { highest[r] = MaxNumber(highest[r], score); });
    bool grew = false;
    Unrolled<kRows>([&](int r) { grew |= (highest[r] - maximum[r]) * scaling.to_power > kSlack; });
    if (WaveAny(grew)) {
      Unrolled<kRows>([&](int r) {
        const float now =
            tile::ReduceRow<T>(highest[r], [](float a, float b) { return MaxNumber(a, b); });
        const float decay = FastExp2((maximum[r] - now) * scaling.to_power);
        maximum[r] = now;
        total[r] *= decay;
        Unrolled<Results<T, B>::kColumns>([&](int c) { results(r, c) *= decay; });
      });
    }
  }

  // Turns scores into weights. A NaN has left the maximum alone, but reaches the total.
  JAX_DEVOPS_DEVICE void Weigh(Scores<T, B>& scores) {
    scores.ForEach([&](float& score, int r, int) {
      score = FastExp2((score - maximum[r]) * scaling.to_power);
      total[r] += score;
    });
  }
};

}  // namespace jax_devops::gpu::attention
