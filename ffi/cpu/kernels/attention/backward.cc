// attention's gradient. A panel of queries meets each block of keys once: five products give its
// scores again, their gradient, and its share of dq, dk and dv.
//
// A thread takes a whole head. If there are too few heads, panels and key blocks are each dealt
// into n hands, and in round t a thread takes panel hand i with key hand i + t. No two threads then
// add to the same row, so the sums have a fixed order with no extra memory or arithmetic.
#include "cpu/kernels/attention/tile.h"
#include "ops/attention.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace attention {
namespace {

// About a hundred queries: deep enough for the sums into dk and dv, and still within L2.
template <class C>
constexpr int64_t kPanelTiles = Clamp<int64_t>(128 / kTileRows<C>, 1, 4);
template <class C>
constexpr int64_t kPanelRows = kPanelTiles<C> * kTileRows<C>;

template <class C>
void AddRows(Lines<C> to, Lines<C> from, int64_t rows, int64_t width, C factor) {
  for (int64_t r = 0; r < rows; ++r) {
    ForEachVector<C>(width, [&](int64_t d, int64_t lanes) JAX_DEVOPS_INLINED {
      Store(to[r] + d, Fma(Load(from[r] + d), Splat(factor), Load(to[r] + d, lanes)), lanes);
    });
  }
}

template <class C>
void ClearRows(Lines<C> to, int64_t rows, int64_t width) {
  for (int64_t r = 0; r < rows; ++r) Fill(to[r], 0, width);
}

// The gradients of one head.
template <class C>
class Backward {
 public:
  Backward(const ops::AttentionGrad& op, int64_t example)
      : op_(op),
        head_(op, op.batch, example, 1),
        k_pitch_(PitchFor<C>(op.head_dim)),
        v_pitch_(PitchFor<C>(op.value_dim)),
        memory_((2 * kKeyBlock + 2 * kPanelRows<C>)*(k_pitch_ + v_pitch_) +
                kPanelRows<C> * k_pitch_ + kKeyBlock * (2 * kScorePitch + kLanes<C>)) {
    const auto at = op.batch.At(example);
    dq_ = {static_cast<C*>(op.dq) + at[op.kDq], op.dq_row};
    dk_ = {static_cast<C*>(op.dk) + at[op.kDk], op.dk_row};
    dv_ = {static_cast<C*>(op.dv) + at[op.kDv], op.dv_row};
    dbias_ = {static_cast<C*>(op.dbias) + at[op.kDbias], op.dbias_row};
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
  }

  // Zeroes the results that belong to one hand of panels and of key blocks.
  void Clear(int64_t hand, int64_t hands) const {
    for (int64_t i = hand * kPanelRows<C>; i < op_.queries; i += hands * kPanelRows<C>) {
      const int64_t rows = Min(kPanelRows<C>, op_.queries - i);
      ClearRows(dq_.From(i, 0), rows, op_.head_dim);
      if (op_.dbias && op_.dbias_row) ClearRows(dbias_.From(i, 0), rows, op_.keys);
    }
    for (int64_t j = hand * kKeyBlock; j < op_.keys; j += hands * kKeyBlock) {
      const int64_t keys = Min(kKeyBlock, op_.keys - j);
      ClearRows(dk_.From(j, 0), keys, op_.head_dim);
      ClearRows(dv_.From(j, 0), keys, op_.value_dim);
      if (op_.dbias && !op_.dbias_row) Fill(dbias_.data + j, 0, keys);
    }
  }

  void Add(int64_t panel_hand, int64_t key_hand, int64_t hands) {
    for (top_ = panel_hand * kPanelRows<C>; top_ < op_.queries; top_ += hands * kPanelRows<C>) {
      const int64_t limit = DescribePanel();
      if (limit <= key_hand * kKeyBlock) continue;
      LoadPanel();
      for (int64_t first = key_hand * kKeyBlock; first < limit; first += hands * kKeyBlock) {
        AddBlock(first, Min(kKeyBlock, limit - first));
      }
      for (int64_t r = 0; r < rows_; r += kLanes<C>) {
        const Lines<C> dq = parts_[r / kTileRows<C>].dq.From(0, r % kTileRows<C>);
        Matrices<C>::Untranspose(k_share_, dq, op_.head_dim);
        AddRows<C>(dq_.From(top_ + r, 0), k_share_, Min<int64_t>(kLanes<C>, rows_ - r),
                   op_.head_dim, op_.scale);
      }
    }
  }

 private:
  static constexpr int64_t kScorePitch = PitchFor<C>(kPanelRows<C>);

  // One tile of the panel, with its arrays transposed.
  struct Part {
    Tile<C> tile;
    Lines<C> q, dout, dq;
    C lse[kTileRows<C>], delta[kTileRows<C>];
  };

  // Returns the largest limit.
  int64_t DescribePanel() {
    rows_ = Min(kPanelRows<C>, op_.queries - top_);
    int64_t limit = 0;
    for (int64_t r = 0; r < rows_; r += kTileRows<C>) {
      Tile<C>& tile = parts_[r / kTileRows<C>].tile;
      tile.Describe(head_, top_ + r, rows_ - r);
      limit = Max(limit, tile.limit);
    }
    return limit;
  }

  void LoadPanel() {
    const Array q{op_.dtype, op_.q}, dout{op_.dtype, op_.dout};
    const Row& top = parts_[0].tile.rows[0];
    Matrices<C>::Copy(q_, q + top.q, op_.q_row, rows_, op_.head_dim);
    Matrices<C>::Copy(dout_, dout + top.out, op_.out_row, rows_, op_.value_dim);
    for (int64_t r = 0; r < rows_; r += kTileRows<C>) {
      Part& part = parts_[r / kTileRows<C>];
      part.tile.Gather(part.q, q, &Row::q, op_.head_dim, static_cast<C>(op_.scale));
      part.tile.Gather(part.dout, dout, &Row::out, op_.value_dim, 1);
      Fill(part.dq.data, 0, op_.head_dim * kTileRows<C>);
      for (int64_t i = 0; i < RoundUp(part.tile.count, kLanes<C>); ++i) {
        const Row& row = part.tile.rows[i];
        part.lse[i] = static_cast<const C*>(op_.lse)[row.lse];
        part.delta[i] = static_cast<const C*>(op_.delta)[row.lse];
      }
    }
  }

  // Turns scores into probabilities, and their gradient into that of the scores.
  static void Differentiate(const Part& part, Lines<C> p, Lines<C> ds, int64_t keys) {
    for (int64_t r = 0; r < part.tile.count; r += kLanes<C>) {
      const Vec<C> lse = Load(part.lse + r), delta = Load(part.delta + r);
      for (int64_t j = 0; j < keys; j += kExpChains) {
        Vec<C> weights[kExpChains];
        for (int c = 0; c < kExpChains; ++c) {
          weights[c] = Min(Splat(ExpParts<Vec<C>>::kHighest), Load(p[j + c] + r) - lse);
        }
        ExpNoOverflow(weights);
        for (int c = 0; c < kExpChains; ++c) {
          const auto unseen = Load(p[j + c] + r) == -kInfinity<C>;
          Store(p[j + c] + r, unseen ? Vec<C>{} : weights[c]);
          Store(ds[j + c] + r, unseen ? Vec<C>{} : weights[c] * (Load(ds[j + c] + r) - delta));
        }
      }
    }
  }

  void AddBlock(int64_t first, int64_t keys) {
    Matrices<C>::Copy(k_, head_.Keys(first), op_.k_row, keys, op_.head_dim);
    Matrices<C>::Copy(v_, head_.Values(first), op_.v_row, keys, op_.value_dim);
    C ones[kTileRows<C>];
    Fill(ones, 1, kTileRows<C>);
    int64_t skipped = 0;  // Leading rows that see none of these keys.
    while (parts_[skipped / kTileRows<C>].tile.limit <= first) skipped += kTileRows<C>;
    for (int64_t r = skipped; r < rows_; r += kTileRows<C>) {
      const Part& part = parts_[r / kTileRows<C>];
      const int64_t seen = Clamp(part.tile.limit - first, 0, keys), rows = part.tile.count;
      const Lines<C> p = p_.From(0, r), ds = ds_.From(0, r);
      Matrices<C>::Multiply(p, Across(k_), part.q, {seen, op_.head_dim, rows});
      Matrices<C>::Multiply(ds, Across(v_), part.dout, {seen, op_.value_dim, rows});
      part.tile.Restrict(p, op_, first, seen);
      Differentiate(part, p, ds, seen);
      Matrices<C>::Multiply(part.dq, Down(k_), ds, {op_.head_dim, seen, rows}, ones);
      ClearRows(p.From(seen, 0), keys - seen, kTileRows<C>);
      ClearRows(ds.From(seen, 0), keys - seen, kTileRows<C>);
    }
    const int64_t depth = rows_ - skipped;
    Matrices<C>::Multiply(v_share_, Across(p_.From(0, skipped)), dout_.From(skipped, 0),
                          {keys, depth, op_.value_dim});
    AddRows<C>(dv_.From(first, 0), v_share_, keys, op_.value_dim, 1);
    Matrices<C>::Multiply(k_share_, Across(ds_.From(0, skipped)), q_.From(skipped, 0),
                          {keys, depth, op_.head_dim});
    AddRows<C>(dk_.From(first, 0), k_share_, keys, op_.head_dim, op_.scale);
    if (op_.dbias) AddToBias(skipped, first, keys);
  }

  // With a pitch of 0, all rows add to the same one.
  void AddToBias(int64_t skipped, int64_t first, int64_t keys) const {
    for (int64_t r = skipped; r < rows_; r += kLanes<C>) {
      Matrices<C>::Untranspose(ds_rows_, ds_.From(0, r), keys);
      AddRows<C>(dbias_.From(top_ + r, first), ds_rows_, Min<int64_t>(kLanes<C>, rows_ - r), keys,
                 1);
    }
  }

  const ops::AttentionGrad& op_;
  const Head head_;
  const int64_t k_pitch_, v_pitch_;
  const Scratch<C> memory_;
  Lines<C> dq_, dk_, dv_, dbias_;
  Lines<C> k_, v_, k_share_, v_share_;  // The block, and what the panel adds to its gradients.
  Lines<C> q_, dout_;                   // The panel.
  Lines<C> p_, ds_, ds_rows_;
  Part parts_[kPanelTiles<C>];
  int64_t top_ = 0, rows_ = 0;  // Which queries the panel has.
};

// The fewest hands that keep the threads busy for most of each round.
int64_t CountHands(int64_t heads, int64_t threads, int64_t most) {
  constexpr double kBusyEnough = 0.85;
  const auto busy = [&](int64_t hands) {
    return 1. * heads * hands / RoundUp(heads * hands, threads);
  };
  int64_t best = 1;
  for (int64_t hands = 2; hands <= most && busy(best) < kBusyEnough; ++hands) {
    if (busy(hands) > busy(best)) best = hands;
  }
  return best;
}

template <class C>
void Differentiate(const ops::AttentionGrad& op, const Pool& pool) {
  const int64_t heads = op.batch.count;
  const double head_cost =
      (op.keys + 16.) * (op.queries + 16.) * (op.head_dim + op.value_dim + 8.) / (2. * kLanes<C>);
  const int64_t hands = CountHands(heads, UsefulThreads(pool, heads * head_cost),
                                   Min(op.queries / kPanelRows<C>, op.keys / kKeyBlock));
  for (int64_t round = 0; round < hands; ++round) {
    ParallelFor(pool, heads * hands, head_cost / (hands * hands), [&](int64_t item) {
      Backward<C> backward(op, item / hands);
      const int64_t hand = item % hands;
      if (round == 0) backward.Clear(hand, hands);
      backward.Add(hand, (hand + round) % hands, hands);
    });
  }
}

}  // namespace
}  // namespace attention

void Run(const ops::AttentionGrad& op, const Pool& pool) {
  WithComputeType(op.dtype, [&]<class C>() { attention::Differentiate<C>(op, pool); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
