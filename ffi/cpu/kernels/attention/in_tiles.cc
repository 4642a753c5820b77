// The forward pass for many queries. Each block of keys and values is copied once, and then serves
// every tile of the task while it is in the cache.
#include "cpu/kernels/attention/tile.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention {
namespace {

template <class C>
struct Running {
  Tile<C> tile;
  Vec<C> peaks[kTileVectors], sums[kTileVectors];
  Lines<C> q, out;  // Transposed like the scores. q is scaled, and out not yet normalized.
};

// One step of the online softmax for one vector of rows. Turns the scores into weights, and returns
// the factor by which earlier weights shrink.
template <class C>
Vec<C> Weigh(Lines<C> scores, int64_t keys, Vec<C>& peak, Vec<C>& sum) {
  Vec<C> even = peak, odd = Max(Load(scores[keys - 1]), peak);
  for (int64_t j = 0; j + 1 < keys; j += 2) {
    even = Max(Load(scores[j]), even);
    odd = Max(Load(scores[j + 1]), odd);
  }
  const Vec<C> new_peak = Max(even, odd), shift = Shift(new_peak);
  const Vec<C> keep = ExpNoOverflow(peak - shift);
  Vec<C> added{};
  for (int64_t j = keys; j % kExpChains; ++j) Store(scores[j], Splat(-kInfinity<C>));
  for (int64_t j = 0; j < keys; j += kExpChains) {
    Vec<C> weights[kExpChains];
    for (int c = 0; c < kExpChains; ++c) weights[c] = Load(scores[j + c]) - shift;
    ExpNoOverflow(weights);
    for (int c = 0; c < kExpChains; ++c) Store(scores[j + c], weights[c]);
    added += (weights[0] + weights[1]) + (weights[2] + weights[3]);
  }
  peak = new_peak;
  sum = Fma(sum, keep, added);
  return keep;
}

template <class C>
void Advance(Running<C>& state, const ops::Attention& op, Lines<C> k, Lines<C> v, int64_t first,
             int64_t keys) {
  alignas(64) C memory[kKeyBlock * kTileRows<C>], keep[kTileRows<C>];
  const Lines<C> scores{memory, kTileRows<C>};
  const int64_t rows = state.tile.count;
  Matrices<C>::Multiply(scores, Across(k), state.q, {keys, op.head_dim, rows});
  state.tile.Restrict(scores, op, first, keys);
  for (int64_t r = 0, i = 0; r < rows; r += kLanes<C>, ++i) {
    Store(keep + r, Weigh(scores.From(0, r), keys, state.peaks[i], state.sums[i]));
  }
  Matrices<C>::Multiply(state.out, Down(v), scores, {op.value_dim, keys, rows}, keep);
}

}  // namespace

template <class C>
void AttendInTiles(const Task<C>& task) {
  const ops::Attention& op = task.op;
  const int64_t tiles = CeilDiv(task.rows, kTileRows<C>);
  const int64_t k_pitch = PitchFor<C>(op.head_dim), v_pitch = PitchFor<C>(op.value_dim);
  const Scratch<Running<C>> states(tiles);
  const Scratch<C> memory((kKeyBlock + tiles * kTileRows<C>)*(k_pitch + v_pitch));
  Carver<C> carver(memory.data());
  const Lines<C> k = carver.Take(kKeyBlock, k_pitch), v = carver.Take(kKeyBlock, v_pitch);

  int64_t limit = 0;
  for (int64_t t = 0; t < tiles; ++t) {
    Running<C>& state = states[t];
    state.tile.Describe(task.head, task.first + t * kTileRows<C>, task.rows - t * kTileRows<C>);
    limit = Max(limit, Min(state.tile.limit, task.end));
    for (int i = 0; i < kTileVectors; ++i) {
      state.peaks[i] = Splat(-kInfinity<C>), state.sums[i] = Vec<C>{};
    }
    state.q = carver.Take(k_pitch, kTileRows<C>);
    state.out = carver.Take(v_pitch, kTileRows<C>);
    state.tile.Gather(state.q, {op.dtype, op.q}, &Row::q, op.head_dim, static_cast<C>(op.scale));
    Fill(state.out.data, 0, op.value_dim * kTileRows<C>);
  }

  for (int64_t first = task.begin; first < limit; first += kKeyBlock) {
    const int64_t keys = Min(kKeyBlock, limit - first);
    Matrices<C>::Copy(k, task.head.Keys(first), op.k_row, keys, op.head_dim);
    Matrices<C>::Copy(v, task.head.Values(first), op.v_row, keys, op.value_dim);
    for (int64_t t = 0; t < tiles; ++t) {
      const int64_t seen = Min(keys, states[t].tile.limit - first);
      if (seen > 0) Advance(states[t], op, k, v, first, seen);
    }
  }

  for (int64_t index = 0; index < task.rows; ++index) {
    const Running<C>& state = states[index / kTileRows<C>];
    const int64_t r = index % kTileRows<C>, i = r / kLanes<C>, lane = r % kLanes<C>;
    if (lane == 0) Matrices<C>::Untranspose(v, state.out.From(0, r), op.value_dim);
    task.Finish(index, state.tile.rows[r], {state.peaks[i][lane], state.sums[i][lane]}, v[lane]);
  }
}

template void AttendInTiles(const Task<float>&);
template void AttendInTiles(const Task<double>&);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention
