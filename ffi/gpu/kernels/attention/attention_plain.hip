// Attention without tiles, for float64 and for heads too wide for them. Each wave sums a slice of
// one row of a result: its lanes each weigh one of the rows to add, then each take some features of
// all those rows.

#include "gpu/device/wave.h"
#include "gpu/kernels/attention/block.h"
#include "gpu/kernels/attention/example.h"

namespace jax_devops::gpu::attention {
namespace {

// Not WaveIndex: with every address in scalar registers, AMD's would run out.
JAX_DEVOPS_DEVICE int64_t TaskOfWave(Grid grid) {
  return BlockIndex(grid) * kWaves + ThreadIndex() / kWaveSize;
}

template <class T>
JAX_DEVOPS_DEVICE Compute<T> Dot(const T* a, const T* b, int64_t size) {
  Compute<T> sum = 0;
#pragma nounroll
  for (int64_t i = 0; i < size; ++i) sum = Fma<Compute<T>>(a[i], b[i], sum);
  return sum;
}

template <class T>
JAX_DEVOPS_DEVICE Compute<T> Score(const Inputs& op, const Example<T, int64_t>& example,
                                   int64_t query, int64_t key) {
  using C = Compute<T>;
  if (op.mask && !op.mask[example.mask_at + query * op.mask_row + key * op.mask_column]) {
    return -kInfinity;
  }
  const C score =
      C(op.scale) * Dot(example.q + query * op.q_row, example.k + key * op.k_row, op.head_dim);
  if (!op.bias) return score;
  const int64_t at = example.bias_at + query * op.bias_row + key * op.bias_column;
  return score + (op.bias_dtype == Dtype::kF32 ? C(static_cast<const float*>(op.bias)[at])
                                               : C(static_cast<const T*>(op.bias)[at]));
}

template <class C>
JAX_DEVOPS_DEVICE C WaveSum(C value) {
  return WaveReduce(value, [](C a, C b) { return a + b; });
}

template <class T>
struct Slice {
  using C = Compute<T>;
  static constexpr int kPerLane = kPlainSlice / kWaveSize;
  int64_t first, features;
  C sums[kPerLane] = {};

  JAX_DEVOPS_DEVICE int64_t Feature(int i) const { return first + i * kWaveSize + LaneIndex(); }

  // Adds up to a wave's worth of `count` rows, each times the weight that its lane holds.
  JAX_DEVOPS_DEVICE void Add(C weight, const T* row, int64_t stride, int64_t count) {
#pragma nounroll
    for (int lane = 0; lane < Min<int64_t>(count, kWaveSize); ++lane, row += stride) {
      const C factor = Shuffle(weight, lane);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (Feature(i) < features) sums[i] = Fma<C>(factor, row[Feature(i)], sums[i]);
      }
    }
  }

  template <class Out, class Finish>
  JAX_DEVOPS_DEVICE void Store(Out* row, Finish finish) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (Feature(i) < features) row[Feature(i)] = Out(finish(sums[i]));
    }
  }
};

template <class T>
JAX_DEVOPS_DEVICE void Forward(const PlainParams<ops::Attention>& p) {
  using C = Compute<T>;
  const auto& op = p.op;
  const int64_t task = TaskOfWave(p.grid);
  if (task >= p.tasks) return;
  const int64_t row = p.slices.Quotient(task);
  const int64_t query = p.rows.Remainder(row);
  const auto at = op.batch.At(p.rows.Quotient(row));
  const Example<T, int64_t> example(op, at);
  Slice<T> slice{p.slices.Remainder(task) * kPlainSlice, op.value_dim};

  C maximum = -kInfinity, total = 0;
  const int64_t end = example.KeysEnd(query);
  for (int64_t first = 0; first < end; first += kWaveSize) {
    const int64_t key = first + LaneIndex();
    const C score = key < end ? Score(op, example, query, key) : -kInfinity;
    const C before = maximum;
    maximum = WaveReduce(MaxNumber(score, before), [](C a, C b) { return MaxNumber(a, b); });
    const C decay = Exp(before - Shift(maximum)), weight = Exp(score - Shift(maximum));
    total = total * decay + weight;
    for (C& sum : slice.sums) sum *= decay;
    slice.Add(weight, example.v + first * op.v_row, op.v_row, end - first);
  }
  total = WaveSum(total);
  slice.Store(static_cast<T*>(op.out) + at[Inputs::kOut] + query * op.out_row,
              [=](C sum) { return total == 0 ? 0 : sum / total; });
  if (slice.Feature(0) == 0) {
    ops::StoreLse(static_cast<C*>(op.lse) + at[Inputs::kLse] + query, op.queries, maximum,
                  Log(total));
  }
}

template <class T>
JAX_DEVOPS_DEVICE void Backward(const PlainParams<ops::AttentionGrad>& p) {
  using C = Compute<T>;
  using Op = ops::AttentionGrad;
  const auto& op = p.op;
  const int64_t task = TaskOfWave(p.grid);
  if (task >= p.tasks) return;
  const int64_t flat_row = p.slices.Quotient(task);
  const int64_t row = p.rows.Remainder(flat_row);
  const auto at = op.batch.At(p.rows.Quotient(flat_row));
  const Example<T, int64_t> example(op, at);
  const T* dout = static_cast<const T*>(op.dout) + at[Op::kOut];
  const bool dq = p.result == Result::kDq, dv = p.result == Result::kDv;
  Slice<T> slice{p.slices.Remainder(task) * kPlainSlice, dv ? op.value_dim : op.head_dim};
  const T* terms = dq ? example.k : dv ? dout : example.q;
  const int64_t stride = dq ? op.k_row : dv ? op.out_row : op.q_row;
  C* dbias = slice.first == 0 && p.result == DbiasWriter(op)
                 ? static_cast<C*>(op.dbias) + at[Op::kDbias]
                 : nullptr;

  C total = 0;
  const int64_t end = dq ? example.KeysEnd(row) : op.queries;
  for (int64_t first = dq ? 0 : example.FirstQuery(row, end); first < end; first += kWaveSize) {
    const int64_t other = first + LaneIndex(), query = dq ? row : other, key = dq ? other : row;
    const C score = other < end ? Score(op, example, query, key) : -kInfinity;
    C weight = 0;
    if (score != -kInfinity) {
      weight = Exp(score - static_cast<const C*>(op.lse)[at[Op::kLse] + query]);
      if (!dv) {
        weight *= Dot(dout + query * op.out_row, example.v + key * op.v_row, op.value_dim) -
                  static_cast<const C*>(op.delta)[at[Op::kLse] + query];
      }
    }
    if (dbias && dq && other < end) dbias[query * op.dbias_row + key] = weight;
    total += weight;
    slice.Add(weight, terms + first * stride, stride, end - first);
  }
  if (dbias && dq) {
    for (int64_t key = end + LaneIndex(); key < op.keys; key += kWaveSize) {
      dbias[row * op.dbias_row + key] = 0;
    }
  } else if (dbias) {
    total = WaveSum(total);
    if (LaneIndex() == 0) dbias[row] = total;
  }
  C* out = dq   ? static_cast<C*>(op.dq) + at[Op::kDq] + row * op.dq_row
           : dv ? static_cast<C*>(op.dv) + at[Op::kDv] + row * op.dv_row
                : static_cast<C*>(op.dk) + at[Op::kDk] + row * op.dk_row;
  slice.Store(out, [&](C sum) { return dv ? sum : sum * C(op.scale); });
}

}  // namespace

// Left to choose the number of blocks, ptxas spills to fit more.
#define JAX_DEVOPS_KERNELS(T)                                                 \
  JAX_DEVOPS_KERNEL_FITTING(kThreads, 2)                                      \
  attention_plain_##T(const PlainParams<ops::Attention> p) { Forward<T>(p); } \
  JAX_DEVOPS_KERNEL_FITTING(kThreads, 2)                                      \
  attention_grad_plain_##T(const PlainParams<ops::AttentionGrad> p) { Backward<T>(p); }
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_KERNELS)

}  // namespace jax_devops::gpu::attention
