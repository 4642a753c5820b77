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

// Under a window, a block is as tall as the window is wide, so that it sees about half of its
// scores, but no less than this, which repays its launches.
constexpr int64_t kMinWindowQueries = 256;

// FlashAttentionScore's documented limits.
constexpr int64_t kMaxFusedHeadDim = 768, kMaxFusedLength = 1'000'000, kMaxFusedBatch = 2'000'000;

// Some queries with the keys that they may see. `bias` and `visible` are optional.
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
// score that it gives hidden keys. A bias therefore takes the other route. It has no softcap.
bool CanFuse(const ops::Attention& op) {
  return !op.bias && op.softcap == 0 && op.head_dim == op.value_dim &&
         op.head_dim <= kMaxFusedHeadDim && std::max(op.queries, op.keys) <= kMaxFusedLength &&
         op.batch.count <= kMaxFusedBatch && HasFusedOperator();
}

Array Fused(Queue& queue, const Block& block, const ops::Attention& op) {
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
             /*padding_mask=*/nullptr, hidden, /*prefix=*/nullptr, op.scale, /*keep=*/1.0,
             kNoWindow, kNoWindow, /*heads=*/1, &layout[0], /*inner_precise=*/0,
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

Array Capped(Queue& queue, const Array& scores, double softcap) {
  const Array cap = Number(queue, scores.dtype, softcap);
  const Array squashed = queue.Empty(scores.dtype, scores.dims);
  queue.Call(acl::kTanh, Divide(queue, scores, cap), squashed);
  return Multiply(queue, squashed, cap);
}

Array Composed(Queue& queue, const Block& block, const ops::Attention& op) {
  const Dtype dtype = ComputeType(block.v.dtype);
  const Array zero = Number(queue, dtype, 0);
  const Array lowest = Number(queue, dtype, -std::numeric_limits<double>::infinity());
  Array scores = zero;
  if (block.q.dim(-1) > 0) {
    scores = Matmul(queue, block.q, block.k.SwapAxes(-1, -2));
    scores = Multiply(queue, scores, Number(queue, dtype, op.scale));
    if (op.softcap != 0) scores = Capped(queue, scores, op.softcap);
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

// Whether i + shift < j, where i and j count the elements of arrays of these shapes.
Array Precedes(Queue& queue, const Dims& i, int64_t shift, const Dims& j) {
  const auto counting = [&](const Dims& dims, int64_t start) {
    Dims values(Product(dims));
    std::iota(values.begin(), values.end(), start);
    return queue.Upload(Dtype::kI64, dims, values.data());
  };
  return Less(queue, counting(i, shift), counting(j, 0));
}

// Hides what lies outside the window of each query, if the first stands at the block's key `at`.
void HideOutsideWindow(Queue& queue, const ops::Attention& op, int64_t at, Block& block) {
  const auto keep = [&](const Array& seen) {
    block.visible =
        block.visible ? Where(queue, block.visible, seen, Bits(queue, Dtype::kBool, false)) : seen;
  };
  const Dims queries = {block.queries, 1}, keys = {block.keys};
  if (at + op.right < block.keys - 1) keep(Precedes(queue, keys, -at - op.right - 1, queries));
  if (at + block.queries - 1 > op.left) keep(Precedes(queue, queries, at - op.left - 1, keys));
}

void Attend(Queue& queue, const ops::Attention& op, const AttentionChunk& chunk, bool fused) {
  const int64_t offset = op.q_offset ? op.q_offset[chunk.offsets[op.kQOffset]] : 0;
  const int64_t length =
      op.kv_length ? std::clamp<int64_t>(op.kv_length[chunk.offsets[op.kKvLength]], 0, op.keys)
                   : op.keys;
  const Array out =
      chunk.Of(op.kOut, op.out, op.dtype, {op.queries, op.value_dim}, {op.out_row, 1});
  int64_t step = op.queries;
  if (!fused || op.mask || op.is_banded()) {
    step = std::min(step, std::max(op.left + op.right, kMinWindowQueries));
    const int64_t seen = std::max<int64_t>(std::min(op.KeysSeenBy(step), length), 1);
    step = std::clamp<int64_t>(kMaxScores / seen / Product(chunk.dims()), 1, step);
  }
  for (int64_t first = 0; first < op.queries; first += step) {
    const int64_t queries = std::min(step, op.queries - first), at = first + offset;
    const int64_t first_key = std::max<int64_t>(at - op.left, 0);
    const int64_t keys = std::min(at + queries + op.right, length) - first_key;
    const Array rows = out.Slice(-2, first, queries);
    if (keys <= 0) {
      Store(queue, rows, Bits(queue, op.dtype, 0));
      continue;
    }
    const auto part = [&](int array, const void* data, Dtype dtype, Dims corner, Dims dims,
                          Dims strides) {
      Array view = chunk.Of(array, data, dtype, dims, strides);
      view.offset += corner[0] * strides[0] + corner[1] * strides[1];
      return view;
    };
    const Dims corner = {first, first_key}, scores = {queries, keys};
    Block block{
        part(op.kQ, op.q, op.dtype, {first, 0}, {queries, op.head_dim}, {op.q_row, 1}),
        part(op.kK, op.k, op.dtype, {first_key, 0}, {keys, op.head_dim}, {op.k_row, 1}),
        part(op.kV, op.v, op.dtype, {first_key, 0}, {keys, op.value_dim}, {op.v_row, 1}),
        part(op.kBias, op.bias, op.bias_dtype, corner, scores, {op.bias_row, op.bias_column}),
        part(op.kMask, op.mask, Dtype::kBool, corner, scores, {op.mask_row, op.mask_column}),
        chunk.dims(),
        queries,
        keys};
    HideOutsideWindow(queue, op, at - first_key, block);
    Store(queue, rows, (fused ? Fused : Composed)(queue, block, op));
  }
}

}  // namespace

void Launch(const ops::Attention& op, Queue& queue) {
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
