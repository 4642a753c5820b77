#include <functional>
#include <numeric>

#include "ops/parse.h"
#include "ops/parse/batch_axes.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

void ParseWindow(Call& call, AttentionInputs& op) {
  constexpr int64_t kUnbounded = AttentionInputs::kUnbounded, kNone[] = {kUnbounded, kUnbounded};
  const Shape window = call.Ints("window", 2, kNone);
  Require(window[0] >= 0 && window[1] >= 0, "window may not be negative, got ", window);
  op.left = std::min(window[0], kUnbounded);
  op.right = call.Flag("causal") ? 0 : std::min(window[1], kUnbounded);
}

// Parses what both passes share, and keeps the buffers that its batch axes point to.
class Inputs {
 public:
  Inputs(Call& call, AttentionInputs& op) : op_(op) {
    q_ = call.Operand("q", 2);
    k_ = call.Operand("k", q_.rank());
    v_ = call.Operand("v", q_.rank());
    RequireFloat(q_);
    sequence_ = call.Axis("sequence_axis", q_);
    Require(sequence_ != -1, "sequence_axis may not be the last axis");
    op = {};
    op.dtype = op.bias_dtype = q_.dtype;
    op.q = q_.data;
    op.k = k_.data;
    op.v = v_.data;
    op.queries = q_.dim(sequence_);
    op.keys = k_.dim(sequence_);
    op.head_dim = q_.dim(-1);
    op.value_dim = v_.dim(-1);
    op.q_row = RowStride(q_, op.dtype, op.queries, op.head_dim);
    op.k_row = RowStride(k_, op.dtype, op.keys, op.head_dim);
    op.v_row = RowStride(v_, op.dtype, op.keys, op.value_dim);
    op.scale = call.Float("scale");
    ParseWindow(call, op);
    if (call.Has("softcap")) {
      op.softcap = call.Float("softcap");
      Require(op.softcap >= op.kLeastSoftcap && op.softcap <= op.kMostSoftcap,
              "softcap must lie in [", op.kLeastSoftcap, ", ", op.kMostSoftcap, "], got ",
              op.softcap);
    }
    if (call.Flag("has_bias")) {
      bias_ = call.Operand("bias", 2);
      if (bias_.dtype != Dtype::kF32) RequireDtype(bias_, op.dtype);
      op.bias = bias_.data;
      op.bias_dtype = bias_.dtype;
      op.bias_row = BroadcastStride(bias_, -2, op.queries);
      op.bias_column = BroadcastStride(bias_, -1, op.keys);
      optional_[0] = Leading(bias_, 2);
    }
    if (call.Flag("has_mask")) {
      mask_ = call.Operand("mask", 2);
      RequireDtype(mask_, Dtype::kBool);
      op.mask = static_cast<const uint8_t*>(mask_.data);
      op.mask_row = BroadcastStride(mask_, -2, op.queries);
      op.mask_column = BroadcastStride(mask_, -1, op.keys);
      optional_[1] = Leading(mask_, 2);
    }
    if (call.Flag("has_q_offset"))
      op.q_offset = Positions(call.Operand("q_offset"), q_offset_, optional_[2]);
    if (call.Flag("has_kv_length"))
      op.kv_length = Positions(call.Operand("kv_length"), kv_length_, optional_[3]);
  }
  Inputs(const Inputs&) = delete;

  // Checks a buffer that is laid out like q.
  int64_t RowStride(const Buffer& buffer, Dtype dtype, int64_t rows, int64_t features) const {
    RequireDtype(buffer, dtype);
    Require(
        buffer.rank() == q_.rank() && buffer.dim(sequence_) == rows && buffer.dim(-1) == features,
        buffer.name, " must have rank ", q_.rank(), ", with ", rows, " rows on axis ", sequence_,
        " and ", features, " features, got shape ", buffer.shape);
    return buffer.after(sequence_).count();
  }

  void RequireRowSums(const Buffer& buffer) const {
    RequireDtype(buffer, ComputeType(op_.dtype));
    RequireLast(buffer, {op_.queries});
  }

  BatchAxes Heads(const Buffer& buffer) const { return Leading(buffer, 1, sequence_); }

  // The inputs' batch axes, followed by `more`.
  template <class... More>
  auto Axes(const More&... more) const {
    return std::array{Heads(q_),    Heads(k_),    Heads(v_),    optional_[0],
                      optional_[1], optional_[2], optional_[3], more...};
  }

 private:
  static const int32_t* Positions(const Buffer& buffer, Buffer& kept, BatchAxes& axes) {
    RequireDtype(buffer, Dtype::kI32);
    kept = buffer;
    axes = Leading(kept, 0);
    return static_cast<const int32_t*>(buffer.data);
  }

  const AttentionInputs& op_;
  Buffer q_, k_, v_, bias_, mask_, q_offset_, kv_length_;
  BatchAxes optional_[4];  // Of bias, mask, q_offset and kv_length.
  int sequence_;
};

// Makes the axes along which keys and their gradients are shared the innermost, and returns how
// many examples they span.
int64_t GroupSharers(Batch<AttentionGrad::kCount>& batch) {
  using Op = AttentionGrad;
  const auto shared = [&](int axis) {
    return std::ranges::all_of(std::array<int, 4>{Op::kK, Op::kV, Op::kDk, Op::kDv},
                               [&](int array) { return batch.strides[array][axis] == 0; });
  };
  std::vector<int> order(batch.rank);
  std::iota(order.begin(), order.end(), 0);
  int64_t group = 1;
  for (const int axis : std::ranges::stable_partition(order, std::not_fn(shared)))
    group *= batch.dims[axis];
  const auto before = batch;
  for (int axis = 0; axis < batch.rank; ++axis) {
    batch.dims[axis] = before.dims[order[axis]];
    for (int array = 0; array < Op::kCount; ++array)
      batch.strides[array][axis] = before.strides[array][order[axis]];
  }
  return group;
}

// Checks that dk and dv are summed along the same axes, on which k and v broadcast.
void RequireSharedAlike(const std::array<BatchAxes, AttentionGrad::kCount>& axes,
                        const BatchAxes& full) {
  using Op = AttentionGrad;
  for (int i = 0; i < full.rank(); ++i) {
    const auto summed = [&](int array) {
      return axes[array].buffer && axes[array].size(i) != full.size(i);
    };
    if (!summed(Op::kDk) && !summed(Op::kDv)) continue;
    Require(full.size(i) > 0, "dk and dv may not be sums over no examples, as along batch axis ", i,
            " of ", full.buffer->name, " ", full.buffer->shape);
    for (const int array : {int{Op::kK}, int{Op::kV}, int{Op::kDk}, int{Op::kDv}}) {
      if (!axes[array].buffer) continue;
      Require(summed(array), "dk or dv is summed along batch axis ", i, ", so ",
              axes[array].buffer->name, " must have size 1 there, got shape ",
              axes[array].buffer->shape);
    }
  }
}

}  // namespace

void Parse(Call& call, Attention& op) {
  const Inputs inputs(call, op);
  const Buffer out = call.Result("out"), lse = call.Result("lse", 2);
  op.out_row = inputs.RowStride(out, op.dtype, op.queries, op.value_dim);
  inputs.RequireRowSums(lse);
  RequireLast(lse, {2, op.queries});
  op.out = out.data;
  op.lse = lse.data;
  const BatchAxes full = inputs.Heads(out);
  op.batch = MakeBatch<Attention::kInputCount>(inputs.Axes(full, Leading(lse, 2).Full()), full);
}

void Parse(Call& call, AttentionGrad& op) {
  const Inputs inputs(call, op);
  const Dtype compute = ComputeType(op.dtype);
  const Buffer dout = call.Operand("dout");
  op.out_row = inputs.RowStride(dout, op.dtype, op.queries, op.value_dim);
  op.dout = dout.data;

  Buffer dq{}, dk{}, dv{}, dbias{};
  BatchAxes dq_axes, dk_axes, dv_axes, dbias_axes;
  op.dq_dtype = compute;
  op.dq_row = op.dk_row = op.dv_row = op.dbias_row = 0;
  if (call.Flag("has_dq", true)) {
    dq = call.Result("dq");
    if (dq.dtype == op.dtype) op.dq_dtype = op.dtype;
    op.dq_row = inputs.RowStride(dq, op.dq_dtype, op.queries, op.head_dim);
    dq_axes = inputs.Heads(dq).Full();
  }
  if (call.Flag("has_dk", true)) {
    dk = call.Result("dk");
    op.dk_row = inputs.RowStride(dk, compute, op.keys, op.head_dim);
    dk_axes = inputs.Heads(dk);
  }
  if (call.Flag("has_dv", true)) {
    dv = call.Result("dv");
    op.dv_row = inputs.RowStride(dv, compute, op.keys, op.value_dim);
    dv_axes = inputs.Heads(dv);
  }
  if (call.Flag("has_dbias")) {
    dbias = call.Result("dbias", 2);
    RequireDtype(dbias, compute);
    RequireLast(dbias, {op.keys});
    op.dbias_row = BroadcastStride(dbias, -2, op.queries);
    dbias_axes = Leading(dbias, 2).Full();
  }
  op.dq = dq.data;
  op.dk = dk.data;
  op.dv = dv.data;
  op.dbias = dbias.data;

  const bool given = call.Flag("has_lse", true);
  Require(!given || dq_axes.buffer, "has_lse needs has_dq");
  const Buffer peak = given ? call.Operand("lse") : call.Result("peak");
  const Buffer total = given ? peak : call.Result("total");
  const Buffer delta = given ? call.Operand("delta") : call.Result("delta");
  inputs.RequireRowSums(peak);
  RequireLike(total, peak);
  RequireLike(delta, peak);
  op.peak = peak.data;
  op.total = given ? nullptr : total.data;
  op.delta = delta.data;

  const BatchAxes rows = Leading(peak, 1), full = given ? dq_axes : rows;
  const auto axes = inputs.Axes(inputs.Heads(dout), rows, dq_axes, dk_axes, dv_axes, dbias_axes);
  op.batch = MakeBatch<AttentionGrad::kCount>(axes, full);
  RequireSharedAlike(axes, full);
  op.group = GroupSharers(op.batch);
}

}  // namespace jax_devops::ops
