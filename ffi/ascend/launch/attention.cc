#include <algorithm>
#include <cctype>
#include <limits>
#include <numeric>

#include "ascend/cann/device.h"
#include "ascend/launch.h"
#include "ascend/launch/chunks.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

using AttentionChunk = Chunk<ops::Attention::kInputCount>;

// Queries are taken in blocks, so that a mask or a score array has at most this many elements
// (64 MiB of float32), or those of one query.
constexpr int64_t kMaxScores = int64_t{1} << 24;

// FlashAttentionScore's documented limits.
constexpr int64_t kMaxFusedHeadDim = 768, kMaxFusedLength = 1'000'000, kMaxFusedBatch = 2'000'000;

// Some queries with all of their keys. `bias` and `visible` are optional.
struct Block {
  Array q, k, v, bias, visible;
  Dims batch;
  int64_t queries, keys;
};

// FlashAttentionScore is documented for the A2 series alone. Plain "Ascend910B" is an older chip.
bool HasFusedOperator() {
  constexpr std::string_view kSeries = "Ascend910B";
  const std::string name = SocName();
  return name.starts_with(kSeries) && std::isdigit(name[kSeries.size()]);
}

// The fused operator scales its bias, needs it in q's dtype, and lets it compete with the finite
// score that it gives hidden keys. A bias therefore takes the other route.
bool CanFuse(const ops::Attention& op) {
  return !op.bias && op.head_dim == op.value_dim && op.head_dim <= kMaxFusedHeadDim &&
         std::max(op.queries, op.keys) <= kMaxFusedLength && op.batch.count <= kMaxFusedBatch &&
         HasFusedOperator();
}

Array Fused(Queue& queue, const Block& block, double scale) {
  // Every example counts as a batch of one head, which avoids the limit of 256 heads.
  const int64_t examples = Product(block.batch), features = block.q.dim(-1);
  const auto flat = [&](const Array& x, int64_t rows, int64_t columns) {
    return Densify(queue, x.BroadcastTo(Joined(block.batch, {rows, columns})))
        .Reshape({examples, 1, rows, columns});
  };
  const Array q = flat(block.q, block.queries, features);
  const Array k = flat(block.k, block.keys, features), v = flat(block.v, block.keys, features);
  Array hidden;
  if (block.visible) {
    // In CANN's masks, true hides a key.
    hidden = Differs(queue, block.visible, Bits(queue, Dtype::kBool, true));
    const bool shared = Product(hidden.dims) == hidden.dim(-2) * hidden.dim(-1);
    hidden = shared ? Densify(queue, hidden.Reshape({hidden.dim(-2), hidden.dim(-1)})
                                         .BroadcastTo({block.queries, block.keys}))
                    : flat(hidden, block.queries, block.keys);
  }
  const Dims statistics = {examples, 1, block.queries, 8};
  const Array max = queue.Empty(Dtype::kF32, statistics),
              sum = queue.Empty(Dtype::kF32, statistics);
  Array out = queue.Empty(q.dtype, q.dims);
  constexpr int64_t kNoWindow = std::numeric_limits<int32_t>::max(), kWholeMask = 1;
  static char layout[] = "BNSD";
  queue.Call(acl::kFlashAttentionScore, q, k, v, /*shift=*/nullptr, /*drop_mask=*/nullptr,
             /*padding_mask=*/nullptr, hidden, /*prefix=*/nullptr, scale, /*keep=*/1.0, kNoWindow,
             kNoWindow, /*heads=*/1, &layout[0], /*inner_precise=*/0,
             /*sparse_mode=*/hidden ? kWholeMask : 0, max, sum, /*softmax=*/nullptr, out);

  // A row with no key, or no score above -inf, holds an average or NaN where we promise 0.
  constexpr double kHiddenScore = -3e38;
  const Array zero = Bits(queue, q.dtype, 0);
  const Array dead = Less(queue, max.Slice(-1, 0, 1), Number(queue, Dtype::kF32, kHiddenScore));
  out = Where(queue, dead, zero, out).Reshape(Joined(block.batch, {block.queries, features}));
  return hidden ? Where(queue, Reduce(queue, acl::kAny, block.visible, -1), out, zero) : out;
}

Array Matmul(Queue& queue, const Array& a, const Array& b) {
  const Array wide_a = Widen(queue, a), wide_b = Widen(queue, b);
  const Array out = queue.Empty(wide_a.dtype, ProductDims(a, b));
  queue.Call(acl::kMatmul, wide_a, wide_b, out, acl::kKeepDtype);
  return out;
}

Array Composed(Queue& queue, const Block& block, double scale) {
  const Dtype dtype = ComputeType(block.v.dtype);
  const Array zero = Number(queue, dtype, 0);
  const Array lowest = Number(queue, dtype, -std::numeric_limits<double>::infinity());
  Array scores = zero;
  if (block.q.dim(-1) > 0) {
    scores = Matmul(queue, block.q, block.k.SwapAxes(-1, -2));
    scores = Multiply(queue, scores, Number(queue, dtype, scale));
  }
  if (block.bias) scores = Add(queue, scores, Convert(queue, block.bias, dtype));
  if (block.visible) scores = Where(queue, block.visible, scores, lowest);
  scores = scores.BroadcastTo(
      Broadcast(scores.dims, Joined(Dims(block.batch.size(), 1), {block.queries, block.keys})));
  const Array weights = queue.Empty(dtype, scores.dims);
  queue.Call(acl::kSoftmax, scores, /*axis=*/-1, weights);
  const Array live = Reduce(queue, acl::kAny, Differs(queue, scores, lowest), -1);
  return Where(queue, live, Matmul(queue, weights, block.v), zero);
}

// Which keys `queries` rows may see, if the first sees up to key `diagonal`.
Array CausalMask(Queue& queue, int64_t queries, int64_t keys, int64_t diagonal) {
  Dims columns(keys), limits(queries);
  std::iota(columns.begin(), columns.end(), 0);
  std::iota(limits.begin(), limits.end(), diagonal + 1);
  const Array column = queue.Upload(Dtype::kI64, {keys}, columns.data());
  return Less(queue, column, queue.Upload(Dtype::kI64, {queries, 1}, limits.data()));
}

void Attend(Queue& queue, const ops::Attention& op, const AttentionChunk& chunk, bool fused) {
  const int64_t offset = op.q_offset ? op.q_offset[chunk.offsets[op.kQOffset]] : 0;
  const int64_t keys =
      op.kv_length ? std::clamp<int64_t>(op.kv_length[chunk.offsets[op.kKvLength]], 0, op.keys)
                   : op.keys;
  const Array out =
      chunk.Of(op.kOut, op.out, op.dtype, {op.queries, op.value_dim}, {op.out_row, 1});
  if (keys == 0) return Store(queue, out, Bits(queue, op.dtype, 0));

  const bool stores_scores = !fused || op.mask || op.is_banded();
  const int64_t step =
      stores_scores ? std::max<int64_t>(kMaxScores / keys / Product(chunk.dims()), 1) : op.queries;
  for (int64_t first = 0; first < op.queries; first += step) {
    const int64_t queries = std::min(step, op.queries - first);
    const auto rows = [&](int array, const void* data, Dtype dtype, int64_t columns, Dims strides) {
      Array view = chunk.Of(array, data, dtype, {queries, columns}, strides);
      view.offset += first * strides[0];
      return view;
    };
    Block block{rows(op.kQ, op.q, op.dtype, op.head_dim, {op.q_row, 1}),
                chunk.Of(op.kK, op.k, op.dtype, {keys, op.head_dim}, {op.k_row, 1}),
                chunk.Of(op.kV, op.v, op.dtype, {keys, op.value_dim}, {op.v_row, 1}),
                rows(op.kBias, op.bias, op.bias_dtype, keys, {op.bias_row, op.bias_column}),
                rows(op.kMask, op.mask, Dtype::kBool, keys, {op.mask_row, op.mask_column}),
                chunk.dims(),
                queries,
                keys};
    if (op.right == 0 && first + offset < keys - 1) {
      const Array causal = CausalMask(queue, queries, keys, first + offset);
      block.visible = block.visible
                          ? Where(queue, block.visible, causal, Bits(queue, Dtype::kBool, false))
                          : causal;
    }
    Store(queue, out.Slice(-2, first, queries), (fused ? Fused : Composed)(queue, block, op.scale));
  }
}

}  // namespace

void Launch(const ops::Attention& op, Queue& queue) {
  Require(op.left == op.kUnbounded && op.right % op.kUnbounded == 0 && op.softcap == 0,
          "Ascend takes no window and no softcap");
  if (op.value_dim == 0) return;
  // Examples go to CANN together only if they share their offset and length.
  int rank = 0;
  for (int axis = op.batch.rank - 1; axis >= 0 && rank < kMatmulBatchRank; --axis, ++rank) {
    if (op.batch.strides[op.kQOffset][axis] || op.batch.strides[op.kKvLength][axis]) break;
  }
  const bool fused = CanFuse(op);
  ForEachChunk(op.batch, rank,
               [&](const AttentionChunk& chunk) { Attend(queue, op, chunk, fused); });
}

}  // namespace jax_devops::ascend
