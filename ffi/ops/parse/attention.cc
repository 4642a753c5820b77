#include "ops/parse.h"
#include "ops/parse/batch_axes.h"
#include "ops/parse/checks.h"

namespace jax_devops::ops {
namespace {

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
    op.causal = call.Flag("causal");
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
  const Buffer dout = call.Operand("dout"), lse = call.Operand("lse"),
               delta = call.Operand("delta");
  const Buffer dq = call.Result("dq"), dk = call.Result("dk"), dv = call.Result("dv");
  const Dtype compute = ComputeType(op.dtype);
  op.out_row = inputs.RowStride(dout, op.dtype, op.queries, op.value_dim);
  inputs.RequireRowSums(lse);
  RequireLike(delta, lse);
  op.dq_row = inputs.RowStride(dq, compute, op.queries, op.head_dim);
  op.dk_row = inputs.RowStride(dk, compute, op.keys, op.head_dim);
  op.dv_row = inputs.RowStride(dv, compute, op.keys, op.value_dim);
  Buffer dbias{};
  BatchAxes dbias_axes;
  op.dbias_row = 0;
  if (call.Flag("has_dbias")) {
    dbias = call.Result("dbias", 2);
    RequireDtype(dbias, compute);
    RequireLast(dbias, {op.keys});
    op.dbias_row = BroadcastStride(dbias, -2, op.queries);
    dbias_axes = Leading(dbias, 2).Full();
  }
  op.dout = dout.data;
  op.lse = lse.data;
  op.delta = delta.data;
  op.dq = dq.data;
  op.dk = dk.data;
  op.dv = dv.data;
  op.dbias = dbias.data;
  const BatchAxes full = inputs.Heads(dq);
  op.batch = MakeBatch<AttentionGrad::kCount>(
      inputs.Axes(inputs.Heads(dout), Leading(lse, 1), full, inputs.Heads(dk).Full(),
                  inputs.Heads(dv).Full(), dbias_axes),
      full);
}

}  // namespace jax_devops::ops
