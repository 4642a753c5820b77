// A panel of queries goes over the keys twice. The first time, two products give its scores and
// dp = dout @ v.T, and from them each row's statistics. Both are kept, so the second time three
// products give its share of dq, dk and dv.
#include "cpu/kernels/attention/panel.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention {
namespace {

// What a thread keeps of a panel's scores: those of about 8,000 keys in float32. Any more would
// come back from main memory, so they are computed again.
constexpr int64_t kMostKeptBytes = 8 << 20;

template <class C>
void ClearRows(Lines<C> to, int64_t rows, int64_t width) {
  for (int64_t r = 0; r < rows; ++r) Fill(to[r], 0, width);
}

// For rows of q or k that ds is about to weigh. Where such an element was seen, ds is already NaN;
// where it was not, it must not turn a weight of 0 into one.
template <class C>
void ClearNonFinite(Lines<C> lines, int64_t rows, int64_t width) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t d = 0; d < width; d += kLanes<C>) {
      const Vec<C> x = Load(lines[r] + d);
      Store(lines[r] + d, Abs(x) < kInfinity<C> ? x : Vec<C>{});
    }
  }
}

template <class C>
class Panel {
 public:
  explicit Panel(const GradientTask<C>& task)
      : task_(task),
        op_(task.op),
        head_(op_, op_.batch, task.head * op_.group, 1),
        finds_statistics_(task.for_queries && op_.finds_statistics()),
        adds_dq_(task.for_queries && op_.dq),
        adds_dk_(task.for_keys && op_.dk),
        adds_dv_(task.for_keys && op_.dv),
        adds_dbias_(op_.dbias && (op_.dbias_row ? task.for_queries : task.for_keys)),
        needs_dp_(op_.dq || op_.dk || op_.dbias),
        needs_slopes_(op_.softcap && (adds_dq_ || adds_dk_)),
        k_pitch_(PitchFor<C>(op_.head_dim)),
        v_pitch_(PitchFor<C>(op_.value_dim)),
        tiles_(Min(kPanelTiles<C>, CeilDiv(op_.group * op_.queries, kTileRows<C>))),
        weight_lines_((needs_slopes_ ? 3 : 2) * kKeyBlock + 1),
        kept_blocks_(finds_statistics_ ? CountKeptBlocks() : 0),
        memory_((2 * kKeyBlock + 2 * kPanelRows<C>)*(k_pitch_ + v_pitch_) +
                kPanelRows<C> * k_pitch_ +
                kKeyBlock * (2 * kScorePitch + kLanes<C>)+(kept_blocks_ + 1) * tiles_ *
                    weight_lines_ * kTileRows<C>) {
    Arena<C> arena(memory_.data());
    k_ = arena.Take(kKeyBlock, k_pitch_), v_ = arena.Take(kKeyBlock, v_pitch_);
    k_share_ = arena.Take(kKeyBlock, k_pitch_), v_share_ = arena.Take(kKeyBlock, v_pitch_);
    q_ = arena.Take(kPanelRows<C>, k_pitch_), dout_ = arena.Take(kPanelRows<C>, v_pitch_);
    p_ = arena.Take(kKeyBlock, kScorePitch), ds_ = arena.Take(kKeyBlock, kScorePitch);
    ds_rows_ = arena.Take(kLanes<C>, kKeyBlock);
    for (Part& part : parts_) {
      part.q = arena.Take(k_pitch_, kTileRows<C>), part.dq = arena.Take(k_pitch_, kTileRows<C>);
      part.dout = arena.Take(v_pitch_, kTileRows<C>);
    }
    weights_ = arena.Take((kept_blocks_ + 1) * tiles_ * weight_lines_, kTileRows<C>);
  }

  void Run() {
    const Stripe panels = task_.panels, blocks = task_.blocks;
    if (task_.for_keys) ClearKeySums();
    for (int64_t top = panels.first * kPanelRows<C>; top < op_.group * op_.queries;
         top += panels.step * kPanelRows<C>) {
      Describe(top);
      if (!task_.for_queries && FirstOf(blocks) >= seen_.limit) continue;
      Gather();
      if (finds_statistics_) FindStatistics();
      LoadStatistics();
      if (adds_dq_ || adds_dk_ || adds_dv_ || adds_dbias_)
        ForEachBlock(blocks, [&](Span block) { AddBlock(block); });
      if (adds_dq_) StoreDq();
    }
  }

 private:
  static constexpr int64_t kScorePitch = PitchFor<C>(kPanelRows<C>);

  // One tile of the panel, with its arrays transposed.
  struct Part {
    Tile<C> tile;
    Lines<C> q, dout, dq;
    C peak[kTileRows<C>], total[kTileRows<C>], delta[kTileRows<C>];
  };

  // A tile against the keys of a block that it sees: exp(score - peak), which is 0 for an unseen
  // key, dp, and the softcap's slopes if they are needed.
  struct Weights {
    Lines<C> exp, dp, slopes;
    C* peak;
  };

  const Row& RowAt(int64_t r) const { return parts_[r / kTileRows<C>].tile.rows[r % kTileRows<C>]; }

  int64_t CountKeptBlocks() const {
    const int64_t most = kMostKeptBytes / (weight_lines_ * kPanelRows<C> * sizeof(C));
    // A panel's keys may start anywhere in a block.
    const int64_t keys = Min(op_.KeysSeenBy(kPanelRows<C>) + kKeyBlock, op_.keys);
    return Min(CeilDiv(keys, kKeyBlock), most);
  }

  // Counts from the panel's first block. Those that are not kept share the last place.
  int64_t PlaceOf(Span block) const {
    return Min(block.start / kKeyBlock - seen_.start / kKeyBlock, kept_blocks_);
  }

  Weights WeightsAt(Span block, int64_t r) const {
    const int64_t place = PlaceOf(block) * tiles_ + r / kTileRows<C>;
    const Lines<C> lines = weights_.From(place * weight_lines_, 0);
    return {lines, lines.From(kKeyBlock, 0),
            needs_slopes_ ? lines.From(2 * kKeyBlock, 0) : Lines<C>{}, lines[weight_lines_ - 1]};
  }

  // Starts where Multiply's groups of lines do, so that none reaches beyond a block.
  static Span Aligned(Span keys) {
    return keys.empty() ? Span{} : Span{keys.start / kLineMultiple * kLineMultiple, keys.limit};
  }

  // Where the first of these blocks starts that does not lie before the panel's keys.
  int64_t FirstOf(Stripe blocks) const {
    const int64_t behind = Max<int64_t>(seen_.start / kKeyBlock - blocks.first, 0);
    return (blocks.first + RoundUp(behind, blocks.step)) * kKeyBlock;
  }

  // Calls use(block) with what the panel sees of each of these blocks.
  template <class Use>
  void ForEachBlock(Stripe blocks, const Use& use) const {
    for (int64_t first = FirstOf(blocks); first < seen_.limit; first += blocks.step * kKeyBlock) {
      Span block{};
      for (int64_t r = 0; r < rows_; r += kTileRows<C>)
        block = block | (parts_[r / kTileRows<C>].tile.seen & Span{first, first + kKeyBlock});
      if (!block.empty()) use(Aligned(block));
    }
  }

  void ClearKeySums() const {
    const auto for_each_block = [&](const auto& clear) {
      for (int64_t j = task_.blocks.first * kKeyBlock; j < op_.keys;
           j += task_.blocks.step * kKeyBlock) {
        clear(j, Min(kKeyBlock, op_.keys - j));
      }
    };
    for_each_block([&](int64_t j, int64_t keys) {
      if (adds_dk_) ClearRows(task_.sums.dk.From(j, 0), keys, op_.head_dim);
      if (adds_dv_) ClearRows(task_.sums.dv.From(j, 0), keys, op_.value_dim);
    });
    if (!adds_dbias_ || op_.dbias_row) return;
    for (int64_t member = 0; member < op_.group; ++member) {
      const auto at = op_.batch.At(task_.head * op_.group + member);
      C* dbias = static_cast<C*>(op_.dbias) + at[op_.kDbias];
      for_each_block([&](int64_t j, int64_t keys) { Fill(dbias + j, 0, keys); });
    }
  }

  // Takes the rows from `top` on.
  void Describe(int64_t top) {
    rows_ = Min(kPanelRows<C>, op_.group * op_.queries - top);
    for (int64_t r = 0; r < rows_;) {
      const int64_t example = task_.head * op_.group + (top + r) / op_.queries;
      const auto at = op_.batch.At(example);
      const Head member(op_, op_.batch, example, 1);
      for (int64_t query = (top + r) % op_.queries; query < op_.queries && r < rows_;
           ++query, ++r) {
        parts_[r / kTileRows<C>].tile.rows[r % kTileRows<C>] = member.At(query);
        dq_at_[r] = at[op_.kDq] + query * op_.dq_row;
        dbias_at_[r] = at[op_.kDbias] + query * op_.dbias_row;
      }
    }
    seen_ = {};
    for (int64_t r = 0; r < rows_; r += kTileRows<C>) {
      Tile<C>& tile = parts_[r / kTileRows<C>].tile;
      tile.Summarize(rows_ - r);
      seen_ = seen_ | tile.seen;
    }
  }

  void Gather() {
    const Array q{op_.dtype, op_.q}, dout{op_.dtype, op_.dout};
    for (int64_t r = 0; r < rows_; r += kTileRows<C>) {
      Part& part = parts_[r / kTileRows<C>];
      part.tile.Gather(part.q, q, &Row::q, op_.head_dim, static_cast<C>(op_.scale));
      if (needs_dp_) part.tile.Gather(part.dout, dout, &Row::out, op_.value_dim, 1);
      if (adds_dq_) Fill(part.dq.data, 0, op_.head_dim * kTileRows<C>);
    }
    for (int64_t r = 0; r < rows_; ++r) {
      if (adds_dk_) Matrices<C>::Copy(q_.From(r, 0), q + RowAt(r).q, 0, 1, op_.head_dim);
      if (adds_dv_) Matrices<C>::Copy(dout_.From(r, 0), dout + RowAt(r).out, 0, 1, op_.value_dim);
      if (adds_dbias_ && op_.dbias_row)
        Fill(static_cast<C*>(op_.dbias) + dbias_at_[r], 0, op_.keys);
    }
    if (adds_dk_) ClearNonFinite(q_, rows_, op_.head_dim);
  }

  // Calls use(part, weights, seen) for each tile that sees some of the block, with its scores in
  // place of weights.exp.
  template <class Use>
  void Score(Span block, const Use& use) {
    const int64_t first = block.start, keys = block.size();
    Matrices<C>::Copy(k_, head_.Keys(first), op_.k_row, keys, op_.head_dim);
    if (needs_dp_) Matrices<C>::Copy(v_, head_.Values(first), op_.v_row, keys, op_.value_dim);
    for (int64_t r = 0; r < rows_; r += kTileRows<C>) {
      Part& part = parts_[r / kTileRows<C>];
      const Span own = Aligned(part.tile.seen & block);
      if (own.empty()) continue;
      const int64_t line = own.start - first, seen = own.size(), rows = part.tile.count;
      const Weights weights = WeightsAt(block, r);
      Matrices<C>::Multiply(weights.exp, Across(k_.From(line, 0)), part.q,
                            {seen, op_.head_dim, rows});
      // With no depth, dp is 0.
      Matrices<C>::Multiply(weights.dp, Across(v_.From(line, 0)), part.dout,
                            {seen, needs_dp_ ? op_.value_dim : 0, rows});
      if (op_.softcap) part.tile.Cap(weights.exp, seen, op_.softcap, weights.slopes);
      part.tile.Restrict(weights.exp, op_, own.start, seen);
      use(part, weights, seen);
    }
  }

  // An online softmax that also sums the weighted dp, in `delta`.
  static void Tally(Part& part, const Weights& weights, int64_t keys) {
    for (int64_t r = 0; r < part.tile.count; r += kLanes<C>) {
      Vec<C> peak = Load(part.peak + r), total = Load(part.total + r), sums[kExpChains] = {};
      const Vec<C> keep = Weigh(weights.exp.From(0, r), keys, peak, total);
      for (int64_t j = 0; j < keys; j += kExpChains) {  // Weigh has left zeros after the last key.
        for (int c = 0; c < kExpChains; ++c) {
          const Vec<C> weight = Load(weights.exp[j + c] + r);
          sums[c] = weight == 0 ? sums[c] : Fma(weight, Load(weights.dp[j + c] + r), sums[c]);
        }
      }
      const Vec<C> added = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      Store(part.delta + r, Fma(Load(part.delta + r), keep, added));
      Store(part.total + r, total);
      Store(part.peak + r, peak);
      Store(weights.peak + r, peak);
    }
  }

  void FindStatistics() {
    for (Part& part : parts_) {
      for (int64_t r = 0; r < kTileRows<C>; ++r)
        part.peak[r] = -kInfinity<C>, part.total[r] = part.delta[r] = 0;
    }
    ForEachBlock({}, [&](Span block) { Score(block, Tally); });
    for (int64_t r = 0; r < rows_; ++r) {
      const Part& part = parts_[r / kTileRows<C>];
      const int64_t i = r % kTileRows<C>, at = RowAt(r).lse;
      static_cast<C*>(op_.peak)[at] = part.peak[i];
      static_cast<C*>(op_.total)[at] = part.total[i];
      static_cast<C*>(op_.delta)[at] = part.total[i] == 0 ? 0 : part.delta[i] / part.total[i];
    }
  }

  void LoadStatistics() {
    for (int64_t r = 0; r < RoundUp(rows_, kLanes<C>); ++r) {
      Part& part = parts_[r / kTileRows<C>];
      const int64_t i = r % kTileRows<C>, at = RowAt(r).lse;
      part.peak[i] = static_cast<const C*>(op_.peak)[at];
      part.total[i] = op_.total ? static_cast<const C*>(op_.total)[at] : 1;
      part.delta[i] = static_cast<const C*>(op_.delta)[at];
      if (adds_dv_ && part.peak[i] == -kInfinity<C>) Fill(dout_[r], 0, op_.value_dim);
    }
  }

  // Turns scores into weights, once the peak is known.
  static void Exponentiate(Part& part, const Weights& weights, int64_t keys) {
    for (int64_t r = 0; r < part.tile.count; r += kLanes<C>) {
      const Vec<C> peak = Load(part.peak + r);
      const Lines<C> scores = weights.exp.From(0, r);
      for (int64_t j = 0; j < keys; j += kExpChains) {
        Vec<C> powers[kExpChains];
        for (int c = 0; c < kExpChains; ++c) {
          powers[c] = Min(Splat(ExpParts<Vec<C>>::kHighest), Load(scores[j + c]) - peak);
        }
        ExpNoOverflow(powers);
        for (int c = 0; c < kExpChains; ++c) {
          Store(scores[j + c], Load(scores[j + c]) == -kInfinity<C> ? Vec<C>{} : powers[c]);
        }
      }
      Store(weights.peak + r, peak);
    }
  }

  // Gives the probabilities and the gradient of the scores.
  static void Normalize(const Part& part, const Weights& weights, int64_t keys, Lines<C> p,
                        Lines<C> ds) {
    for (int64_t r = 0; r < part.tile.count; r += kLanes<C>) {
      const Vec<C> decay = ExpNoOverflow(Load(weights.peak + r) - Shift(Load(part.peak + r)));
      const Vec<C> factor = decay / Load(part.total + r), delta = Load(part.delta + r);
      for (int64_t j = 0; j < keys; ++j) {
        const Vec<C> weight = Load(weights.exp[j] + r), probability = weight * factor;
        Store(p[j] + r, weight == 0 ? Vec<C>{} : probability);
        Store(ds[j] + r, weight == 0 ? Vec<C>{} : probability * (Load(weights.dp[j] + r) - delta));
      }
    }
  }

  // The slope of an unseen key may be NaN.
  static void ApplySlopes(Lines<C> ds, Lines<C> slopes, int64_t keys, int64_t rows) {
    for (int64_t r = 0; r < rows; r += kLanes<C>) {
      for (int64_t j = 0; j < keys; ++j) {
        const Vec<C> each = Load(ds[j] + r);
        Store(ds[j] + r, each == 0 ? each : each * Load(slopes[j] + r));
      }
    }
  }

  void AddBlock(Span block) {
    const int64_t first = block.start, keys = block.size();
    if (PlaceOf(block) == kept_blocks_) {
      Score(block, Exponentiate);
    } else if (adds_dq_) {
      Matrices<C>::Copy(k_, head_.Keys(first), op_.k_row, keys, op_.head_dim);
    }
    if (adds_dq_) ClearNonFinite(k_, keys, op_.head_dim);
    C ones[kTileRows<C>];
    Fill(ones, 1, kTileRows<C>);
    // The rows before `skipped` and from `end` on see none of these keys.
    const auto seen_by = [&](int64_t r) {
      return Aligned(parts_[r / kTileRows<C>].tile.seen & block);
    };
    int64_t skipped = 0, end = rows_;
    while (seen_by(skipped).empty()) skipped += kTileRows<C>;
    while (seen_by(end - 1).empty()) end = (end - 1) / kTileRows<C> * kTileRows<C>;
    for (int64_t r = skipped; r < end; r += kTileRows<C>) {
      const Part& part = parts_[r / kTileRows<C>];
      const Span own = seen_by(r);
      const int64_t seen = own.size(), line = seen ? own.start - first : 0, rows = part.tile.count;
      for (const Lines<C> lines : {p_, ds_}) {
        ClearRows(lines.From(0, r), line, kTileRows<C>);
        ClearRows(lines.From(line + seen, r), keys - line - seen, kTileRows<C>);
      }
      if (seen == 0) continue;
      const Weights weights = WeightsAt(block, r);
      const Lines<C> ds = ds_.From(line, r);
      Normalize(part, weights, seen, p_.From(line, r), ds);
      if (adds_dbias_) AddToBias(ds, r, rows, own);
      if (needs_slopes_) ApplySlopes(ds, weights.slopes, seen, rows);
      if (adds_dq_)
        Matrices<C>::Multiply(part.dq, Down(k_.From(line, 0)), ds, {op_.head_dim, seen, rows},
                              ones);
    }
    const int64_t depth = end - skipped;
    if (adds_dv_) {
      Matrices<C>::Multiply(v_share_, Across(p_.From(0, skipped)), dout_.From(skipped, 0),
                            {keys, depth, op_.value_dim});
      AddRows<C>(task_.sums.dv.From(first, 0), v_share_, keys, op_.value_dim, 1);
    }
    if (adds_dk_) {
      Matrices<C>::Multiply(k_share_, Across(ds_.From(0, skipped)), q_.From(skipped, 0),
                            {keys, depth, op_.head_dim});
      AddRows<C>(task_.sums.dk.From(first, 0), k_share_, keys, op_.head_dim, op_.scale);
    }
  }

  void AddToBias(Lines<C> ds, int64_t top, int64_t rows, Span keys) const {
    for (int64_t r = 0; r < rows; ++r) {
      if (r % kLanes<C> == 0) Matrices<C>::Untranspose(ds_rows_, ds.From(0, r), keys.size());
      const Lines<C> dbias{static_cast<C*>(op_.dbias) + dbias_at_[top + r] + keys.start, 0};
      AddRows<C>(dbias, ds_rows_.From(r % kLanes<C>, 0), 1, keys.size(), 1);
    }
  }

  void StoreDq() const {
    const C scale = static_cast<C>(op_.scale);
    WithStoredType<C>(op_.dq_dtype, [&]<class T>() {
      for (int64_t r = 0; r < rows_; ++r) {
        if (r % kLanes<C> == 0) {
          const Lines<C> dq = parts_[r / kTileRows<C>].dq.From(0, r % kTileRows<C>);
          Matrices<C>::Untranspose(k_share_, dq, op_.head_dim);
        }
        T* to = static_cast<T*>(op_.dq) + dq_at_[r];
        ForEachVector<T>(op_.head_dim, [&](int64_t d, int64_t lanes) JAX_DEVOPS_INLINED {
          Store(to + d, Load(k_share_[r % kLanes<C>] + d) * scale, lanes);
        });
      }
    });
  }

  const GradientTask<C>& task_;
  const ops::AttentionGrad& op_;
  const Head head_;
  const bool finds_statistics_, adds_dq_, adds_dk_, adds_dv_, adds_dbias_, needs_dp_, needs_slopes_;
  const int64_t k_pitch_, v_pitch_, tiles_, weight_lines_, kept_blocks_;
  const Scratch<C> memory_;
  Lines<C> k_, v_, k_share_, v_share_;  // The block, and what the panel adds to its gradients.
  Lines<C> q_, dout_;                   // The panel.
  Lines<C> weights_, p_, ds_, ds_rows_;
  Part parts_[kPanelTiles<C>];
  int64_t dq_at_[kPanelRows<C>], dbias_at_[kPanelRows<C>];  // Where each row starts.
  int64_t rows_ = 0;
  Span seen_{};  // By any of the rows.
};

}  // namespace

template <class C>
void Differentiate(const GradientTask<C>& task) {
  Panel<C>(task).Run();
}

template void Differentiate(const GradientTask<float>&);
template void Differentiate(const GradientTask<double>&);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention
