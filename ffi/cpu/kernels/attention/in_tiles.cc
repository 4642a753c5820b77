// The forward pass for many queries. Each block of keys and values is copied once, and then serves
// every tile of the task while it is in the cache.
#include "cpu/kernels/attention/tile.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention {
namespace {

template <class C>
struct OnlineSoftmax {
  Tile<C> tile;
  Vec<C> peaks[kTileVectors], sums[kTileVectors];
  Lines<C> q, out;  // Transposed like the scores. q is scaled, and out not yet normalized.
};

// The two products of a tile, and the form in which they take their operands.
template <class C>
struct PlainProducts {
  static constexpr int kKeysPerLine = 1;  // Of the values.
  const ops::Attention& op;

  void LoadQueries(Lines<C> q, const Tile<C>& tile) const {
    tile.Gather(q, {op.dtype, op.q}, &Row::q, op.head_dim, static_cast<C>(op.scale));
  }
  void LoadBlock(Lines<C> k, Lines<C> v, const Head& head, int64_t first, int64_t keys) const {
    Matrices<C>::Copy(k, head.Keys(first), op.k_row, keys, op.head_dim);
    Matrices<C>::Copy(v, head.Values(first), op.v_row, keys, op.value_dim);
  }
  void Score(Lines<C> scores, Lines<C> k, Lines<C> q, int64_t keys, int64_t rows) const {
    Matrices<C>::Multiply(scores, Across(k), q, {keys, op.head_dim, rows});
  }
  void AddValues(Lines<C> out, const C* keep, Lines<C> v, Lines<C> weights, int64_t keys,
                 int64_t rows) const {
    Matrices<C>::Multiply(out, Down(v), weights, {op.value_dim, keys, rows}, keep);
  }
};

// The same on bfloat16 dot products. q must stay a bfloat16, so the scores are scaled instead.
struct PairedProducts {
  using C = float;
  static constexpr int kKeysPerLine = 2;
  const ops::Attention& op;

  void LoadQueries(Lines<C> q, const Tile<C>& tile) const {
    tile.Gather(q, {op.dtype, op.q}, &Row::q, op.head_dim, 1);
    products::PairRuns(q.data, op.head_dim, q.pitch, q.data);
  }
  void LoadBlock(Lines<C> k, Lines<C> v, const Head& head, int64_t first, int64_t keys) const {
    for (int64_t j = 0; j < keys; ++j) {  // A row of keys is in pairs as it lies.
      if (op.head_dim % 2) k[j][op.head_dim / 2] = 0;
      CopyBytes(k[j], head.Keys(first + j).data, op.head_dim * sizeof(BF16));
    }
    Matrices<C>::Copy(v, head.Values(first), op.v_row, keys, op.value_dim);
    products::PairRuns(v.data, keys, v.pitch, v.data);
  }
  void Score(Lines<C> scores, Lines<C> k, Lines<C> q, int64_t keys, int64_t rows) const {
    Matrices<C>::MultiplyPairs(scores, Across(k), q, {keys, CeilDiv(op.head_dim, 2), rows});
    const C scale = static_cast<C>(op.scale);
    for (int64_t r = 0; r < rows; r += kLanes<C>) {
      for (int64_t j = 0; j < keys; ++j) Store(scores[j] + r, Load(scores[j] + r) * scale);
    }
  }
  // Weigh has left zeros after an odd last key. A NaN weight has reached its row's sum already.
  void AddValues(Lines<C> out, const C* keep, Lines<C> v, Lines<C> weights, int64_t keys,
                 int64_t rows) const {
    for (int64_t r = 0; r < rows; r += kLanes<C>) {
      const auto rounded = [&](int64_t j) {
        return BitCast<Floats>((BitCast<FloatBits>(Load(weights[j] + r)) + 0x8000) & 0xffff0000);
      };
      for (int64_t j = 0; j < keys; j += 2)
        Store(weights[j / 2] + r, products::Pair(rounded(j), rounded(j + 1)));
    }
    Matrices<C>::MultiplyPairs(out, Down(v), weights, {op.value_dim, CeilDiv(keys, 2), rows}, keep);
  }
};

template <class C, class Products>
void Advance(OnlineSoftmax<C>& state, Products products, Lines<C> k, Lines<C> v, int64_t first,
             int64_t keys) {
  alignas(64) C memory[kKeyBlock * kTileRows<C>], keep[kTileRows<C>];
  const Lines<C> scores{memory, kTileRows<C>};
  const int64_t rows = state.tile.count;
  products.Score(scores, k, state.q, keys, rows);
  if (products.op.softcap) state.tile.Cap(scores, keys, products.op.softcap);
  state.tile.Restrict(scores, products.op, first, keys);
  for (int64_t r = 0, i = 0; r < rows; r += kLanes<C>, ++i) {
    Store(keep + r, Weigh(scores.From(0, r), keys, state.peaks[i], state.sums[i]));
  }
  products.AddValues(state.out, keep, v, scores, keys, rows);
}

template <class C, class Products>
void Attend(const Task<C>& task, Products products) {
  const ops::Attention& op = task.op;
  const int64_t tiles = CeilDiv(task.rows, kTileRows<C>);
  const int64_t k_pitch = PitchFor<C>(op.head_dim), v_pitch = PitchFor<C>(op.value_dim);
  const Scratch<OnlineSoftmax<C>> states(tiles);
  // A tile may start at any key of a block, and Multiply reads whole groups of lines from there.
  constexpr int64_t kLines = kKeyBlock + kLineMultiple;
  const Scratch<C> memory((kLines + tiles * kTileRows<C>)*(k_pitch + v_pitch));
  Arena<C> arena(memory.data());
  const Lines<C> k = arena.Take(kLines, k_pitch), v = arena.Take(kLines, v_pitch);

  Span all{};
  for (int64_t t = 0; t < tiles; ++t) {
    OnlineSoftmax<C>& state = states[t];
    state.tile.Describe(task.head, task.first + t * kTileRows<C>, task.rows - t * kTileRows<C>);
    all = all | (state.tile.seen & task.keys);
    for (int i = 0; i < kTileVectors; ++i) {
      state.peaks[i] = Splat(-kInfinity<C>), state.sums[i] = Vec<C>{};
    }
    state.q = arena.Take(k_pitch, kTileRows<C>);
    state.out = arena.Take(v_pitch, kTileRows<C>);
    products.LoadQueries(state.q, state.tile);
    Fill(state.out.data, 0, op.value_dim * kTileRows<C>);
  }

  // Where a block starts does not depend on the task's rows, so no result depends on the threads.
  constexpr int kPerLine = Products::kKeysPerLine;
  const int64_t skipped = (all.start - task.keys.start) / kKeyBlock * kKeyBlock;
  for (int64_t first = task.keys.start + skipped; !all.empty() && first < all.limit;
       first += kKeyBlock) {
    const Span block{first, Min(first + kKeyBlock, all.limit)};
    products.LoadBlock(k, v, task.head, first, block.size());
    for (int64_t t = 0; t < tiles; ++t) {
      const Span seen = states[t].tile.seen & block;
      if (seen.empty()) continue;
      const int64_t line = (seen.start - first) / kPerLine, start = first + line * kPerLine;
      Advance(states[t], products, k.From(line * kPerLine, 0), v.From(line, 0), start,
              seen.limit - start);
    }
  }

  for (int64_t index = 0; index < task.rows; ++index) {
    const OnlineSoftmax<C>& state = states[index / kTileRows<C>];
    const int64_t r = index % kTileRows<C>, i = r / kLanes<C>, lane = r % kLanes<C>;
    if (lane == 0) Matrices<C>::Untranspose(v, state.out.From(0, r), op.value_dim);
    task.Finish(index, state.tile.rows[r], {state.peaks[i][lane], state.sums[i][lane]}, v[lane]);
  }
}

}  // namespace

template <class C>
void AttendInTiles(const Task<C>& task) {
  if constexpr (kMayPair<C>) {
    if (products::UsesPairs(task.op.dtype)) return Attend(task, PairedProducts{task.op});
  }
  Attend(task, PlainProducts<C>{task.op});
}

template void AttendInTiles(const Task<float>&);
template void AttendInTiles(const Task<double>&);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention
