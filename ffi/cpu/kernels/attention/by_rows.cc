// The forward pass for too few queries to fill a vector, as in decoding. Reading keys and values is
// then the whole cost, so they are used where they lie, a block at a time for all the rows.
#include "cpu/kernels/attention/rows.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention {
namespace {

// Keys per block: later rows find it in the cache, and the softmax's fixed costs are spread thin.
constexpr int64_t kBlock = 64;
// Vectors of the result that are summed at once: enough to hide an FMA's latency.
constexpr int kSumVectors = 8;

// Keys and values this large in all come from main memory, where prefetching gains a fifth. From
// the cache it loses as much.
constexpr double kColdBytes = 12 << 20;

template <class T>
JAX_DEVOPS_SIMD void Prefetch(Array from, int64_t stride, int64_t rows, int64_t width) {
  constexpr int kIntoL2 = 2;
  for (int64_t r = 0; r < rows; ++r) {
    const T* row = static_cast<const T*>(from.data) + r * stride;
    for (int64_t d = 0; d < width; d += 64 / sizeof(T)) __builtin_prefetch(row + d, 0, kIntoL2);
  }
}

// Keys and values to ask for, `share` rows at a time, so that memory works while the arithmetic
// does.
struct Lookahead {
  int64_t next, end, share;

  template <class T, class C>
  JAX_DEVOPS_SIMD void Step(const Task<C>& task) {
    if (next >= end) return;
    const int64_t rows = Min(share, end - next);
    Prefetch<T>(task.head.Keys(next), task.op.k_row, rows, task.op.head_dim);
    Prefetch<T>(task.head.Values(next), task.op.v_row, rows, task.op.value_dim);
    next += rows;
  }
};

// The products of q, which is padded with zeros, with up to a vector of keys.
template <class T>
JAX_DEVOPS_SIMD Vec<T> Score(const Compute<T>* q, const T* k, int64_t stride, int64_t keys,
                             int64_t width) {
  Vec<T> dots[kLanes<T>] = {};
  const T* rows[kLanes<T>];
#pragma GCC unroll 16
  for (int j = 0; j < kLanes<T>; ++j) rows[j] = k + Min<int64_t>(j, keys - 1) * stride;
  int64_t d = 0;
  for (; d + kLanes<T> <= width; d += kLanes<T>) {
    const Vec<T> query = Load(q + d);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes<T>; ++j) dots[j] = Fma(query, Load(rows[j] + d), dots[j]);
  }
  if (d < width) {
    Vec<T> edges[kLanes<T>];
#pragma GCC unroll 1
    for (int j = 0; j < kLanes<T>; ++j) {
      edges[j] = Load(k + Min<int64_t>(j, keys - 1) * stride + d, width - d);
    }
#pragma GCC unroll 16
    for (int j = 0; j < kLanes<T>; ++j) dots[j] = Fma(Load(q + d), edges[j], dots[j]);
  }
  return ReduceEach<Plus>(dots);
}

// sum = keep * sum + weights @ v, for features from `d` on, in ever narrower strips.
template <int kVectors, class T>
void AddValues(Compute<T>* sum, Vec<T> keep, const Compute<T>* weights, const T* v, int64_t stride,
               int64_t keys, int64_t d, int64_t width) {
  for (; kVectors == 1 ? d < width : d + kVectors * kLanes<T> <= width; d += kVectors * kLanes<T>) {
    Vec<T> sums[kVectors] = {};
    const int64_t lanes = kVectors == 1 ? width - d : kLanes<T>;
    for (int64_t j = 0; j < keys; ++j) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        sums[i] = Fma(Splat(weights[j]), Load(v + j * stride + d + i * kLanes<T>, lanes), sums[i]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      Compute<T>* to = sum + d + i * kLanes<T>;
      Store(to, Fma(Load(to), keep, sums[i]));
    }
  }
  if constexpr (kVectors > 1)
    AddValues<kVectors / 2>(sum, keep, weights, v, stride, keys, d, width);
}

template <class C>
void Restrict(C* scores, const ops::Attention& op, const Row& row, int64_t first, int64_t keys) {
  if (op.softcap) {
    const Softcap<C> cap(op.softcap);
    for (int64_t j = 0; j < keys; j += kLanes<C>) Store(scores + j, cap(Load(scores + j)).score);
  }
  if (op.bias) {
    WithFloatType(op.bias_dtype, [&]<class B>() {
      const B* bias = static_cast<const B*>(op.bias) + row.bias;
      for (int64_t j = 0; j < keys; ++j) scores[j] += Widen(bias[(first + j) * op.bias_column]);
    });
  }
  for (int64_t j = Max<int64_t>(row.clear - first, 0); j < keys; ++j) {
    scores[j] = op.mask[row.mask + first + j] ? scores[j] : -kInfinity<C>;
  }
}

// One step of the online softmax. Turns the scores into weights, and returns the factor by which
// earlier weights shrink.
template <class C>
Vec<C> Weigh(C* scores, int64_t keys, Totals<C>& totals) {
  const auto load = [&](int64_t j) {
    return FirstLanes<C>(keys - j) ? Load(scores + j) : Splat(-kInfinity<C>);
  };
  Vec<C> peak = Splat(totals.peak), added{};
  for (int64_t j = 0; j < keys; j += kLanes<C>) peak = Max(load(j), peak);
  peak = AcrossLanes<Larger>(peak);
  const Vec<C> shift = Shift(peak), keep = ExpNoOverflow(totals.peak - shift);
  for (int64_t j = 0; j < keys; j += kLanes<C>) {
    const Vec<C> weight = ExpNoOverflow(load(j) - shift);
    Store(scores + j, weight);
    added += weight;
  }
  totals = {peak[0], totals.sum * keep[0] + ReduceSum(added)};
  return keep;
}

template <class C>
struct OnlineSoftmax {
  Row row;
  Totals<C> totals;
  C *q, *sum;
};

template <class T, class C>
void Advance(OnlineSoftmax<C>& state, const Task<C>& task, int64_t first, int64_t keys,
             Lookahead& ahead) {
  const ops::Attention& op = task.op;
  const T* k = static_cast<const T*>(task.head.Keys(first).data);
  const T* v = static_cast<const T*>(task.head.Values(first).data);
  alignas(64) C scores[kBlock];
  for (int64_t j = 0; j < keys; j += kLanes<C>) {
    ahead.Step<T>(task);
    Store(scores + j, Score(state.q, k + j * op.k_row, op.k_row, keys - j, op.head_dim));
  }
  Restrict(scores, op, state.row, first, keys);
  const Vec<C> keep = Weigh(scores, keys, state.totals);
  AddValues<kSumVectors>(state.sum, keep, scores, v, op.v_row, keys, 0, op.value_dim);
}

template <class T, class C>
void Attend(const Task<C>& task) {
  const ops::Attention& op = task.op;
  const int64_t q_width = RoundUp(op.head_dim, kLanes<C>);
  const int64_t width = q_width + RoundUp(op.value_dim, kLanes<C>);
  const Scratch<OnlineSoftmax<C>> states(task.rows);
  const Scratch<C> memory(task.rows * width);
  Fill(memory.data(), 0, task.rows * width);
  Span all{};
  for (int64_t r = 0; r < task.rows; ++r) {
    C* q = memory.data() + r * width;
    states[r] = {task.head.At(task.first + r), {-kInfinity<C>, 0}, q, q + q_width};
    all = all | (states[r].row.keys & task.keys);
    Convert(q, static_cast<const T*>(op.q) + states[r].row.q, op.head_dim);
    for (int64_t d = 0; d < op.head_dim; ++d) q[d] *= static_cast<C>(op.scale);
  }
  const int64_t heads = op.batch.count / task.head.group();
  const bool is_cold = 1. * heads * task.head.Reach().size() * width * sizeof(T) >= kColdBytes;
  for (int64_t first = all.start; first < all.limit; first += kBlock) {
    const Span block{first, Min(first + kBlock, all.limit)};
    Lookahead ahead{first + kBlock, is_cold ? Min(first + 2 * kBlock, all.limit) : 0,
                    CeilDiv(kLanes<C>, task.rows)};
    for (int64_t r = 0; r < task.rows; ++r) {
      const Span seen = states[r].row.keys & block;
      if (!seen.empty()) Advance<T>(states[r], task, seen.start, seen.size(), ahead);
    }
  }
  for (int64_t r = 0; r < task.rows; ++r) {
    task.Finish(r, states[r].row, states[r].totals, states[r].sum);
  }
}

}  // namespace

template <class C>
void AttendByRows(const Task<C>& task) {
  WithStoredType<C>(task.op.dtype, [&]<class T>() { Attend<T>(task); });
}

template void AttendByRows(const Task<float>&);
template void AttendByRows(const Task<double>&);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention
