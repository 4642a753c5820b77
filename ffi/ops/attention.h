#pragma once

#include "core/batch.h"
#include "core/dtype.h"

namespace jax_devops::ops {

// What the forward and the backward pass share.
//
// q, k, v, the result and their gradients keep their rows on `sequence_axis` (-2, or further out
// for JAX's [B, T, N, H]) and their dense features on the last axis. All other axes are batch
// axes, which broadcast; grouped heads arrive as such an axis. Every other buffer has the batch
// axes first: bias and mask [batch..., queries or 1, keys or 1], q_offset and kv_length [batch...].
// Attributes: scale, causal, sequence_axis, has_bias, has_mask, has_q_offset, has_kv_length,
// and the optional window, which is (left, right), and softcap.
//
// A score is s = scale * q . k, or with a softcap softcap * tanh(s / softcap), plus the bias.
// Query i sees key j if j < kv_length (clamped to [0, keys]), the mask is true, and j lies from
// i + q_offset - left to i + q_offset + right, in 64 bits. `causal` makes `right` 0.
// The score of an unseen key is replaced by -inf, whatever it was.
// A row with no score above -inf gives 0 and a log-sum-exp of -inf, and takes no gradient. A NaN or
// +inf score makes its row NaN. Rows of k and v from kv_length on are never read.
struct AttentionInputs {
  enum { kQ, kK, kV, kBias, kMask, kQOffset, kKvLength, kOut, kLse, kInputCount };
  // A side of the window that hides nothing, at any position.
  static constexpr int64_t kUnbounded = int64_t{1} << 60;
  // A softcap and its inverse leave float32 room for the scores.
  static constexpr double kLeastSoftcap = 1e-30, kMostSoftcap = 1e30;
  Dtype dtype;
  Dtype bias_dtype;  // `dtype` or float32.
  const void* q;
  const void* k;
  const void* v;
  const void* bias;  // This and the next three are null if absent.
  const uint8_t* mask;
  const int32_t* q_offset;
  const int32_t* kv_length;
  int64_t queries, keys, head_dim, value_dim;  // Any of them may be 0.
  int64_t q_row, k_row, v_row, out_row;        // Strides between rows.
  int64_t bias_row, bias_column;               // 0 where it broadcasts; columns are 0 or 1.
  int64_t mask_row, mask_column;
  int64_t left, right;  // From 0 to kUnbounded.
  double scale;
  double softcap;  // 0 if there is none.

  // Whether the position of a query has a say in which keys it sees.
  JAX_DEVOPS_INLINE bool is_banded() const { return left < kUnbounded || right < kUnbounded; }
  // The most keys that so many neighbouring queries see between them.
  JAX_DEVOPS_INLINE int64_t KeysSeenBy(int64_t rows) const {
    return left + right + rows < keys ? left + right + rows : keys;
  }
};

// (q, k, v[, bias][, mask][, q_offset][, kv_length]) -> (out, lse).
struct Attention : AttentionInputs {
  void* out;
  // [batch..., 2, queries] in the compute type: log(sum(exp(score))), then what rounding took from
  // it, which beside a bias of -1e9 is all of log(keys). Only stored programs read it.
  void* lse;
  Batch<kInputCount> batch;
};

// Writes both parts of one row's log-sum-exp, the first of them at `lse`.
template <class T>
JAX_DEVOPS_INLINE void StoreLse(T* lse, int64_t queries, T peak, T log_total) {
  const T rounded = peak + log_total;
  lse[0] = rounded;
  // A row that sees no key has lost nothing; a NaN here would trip jax_debug_nans.
  lse[queries] = rounded > -T(__builtin_inff()) ? (peak - rounded) + log_total : T(0);
}

// (the same operands, dout) -> ([dq][, dk][, dv][, dbias], peak, total, delta).
// More attributes: has_dbias, and the optional has_dq, has_dk, has_dv and has_lse, true if absent.
//
// With p = exp(score - peak) / total and ds = p * (dout @ v.T - delta), both 0 for unseen keys:
// dq = scale * ds @ k, dk = scale * ds.T @ q, dv = p.T @ dout and dbias = ds. For dq and dk, ds is
// first multiplied by the softcap's slope. What an unseen pair holds, NaN too, reaches neither dq
// nor dk, and a row that sees no key adds nothing to dv.
//
// The kernel finds each row's statistics itself, so that p sums to 1 and ds to 0 however its own
// scores are rounded; the last three results are its room for them. With has_lse it has no such
// results, and trusts two more operands instead: lse, a peak whose total is 1, and delta.
//
// Results are in the compute type, but dq may be in `dtype`. Where k and v both broadcast, so may
// dk and dv, which are then sums. Nothing else broadcasts: every example writes all of its own.
struct AttentionGrad : AttentionInputs {
  enum { kDq = kInputCount, kDk, kDv, kDbias, kCount };
  const void* dout;  // Laid out like the result: kOut, out_row.
  void* peak;        // This and the next two are [batch..., queries] in the compute type: kLse.
  void* total;       // Null if the other two are given.
  void* delta;
  void* dq;  // This and the next three are null if not asked for.
  void* dk;
  void* dv;
  void* dbias;  // [batch..., queries or 1, keys].
  Dtype dq_dtype;
  int64_t dq_row, dk_row, dv_row;
  int64_t dbias_row;  // `keys`, or 0 if ds is summed over the queries.
  int64_t group;      // So many neighbouring examples have the same k, v, dk and dv.
  Batch<kCount> batch;

  JAX_DEVOPS_INLINE bool finds_statistics() const { return total != nullptr; }
};

}  // namespace jax_devops::ops
