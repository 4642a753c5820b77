#include "ascend/launch.h"
#include "ascend/launch/chunks.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

// Concatenation only moves bits, so every dtype travels as signed integers, which every chip takes.
struct Words {
  Dtype dtype;
  int64_t per_element;
};

Words WordsOf(Dtype dtype) {
  const int bytes = SizeOf(dtype);
  if (bytes >= 4) return {Dtype::kI32, bytes / 4};
  return {bytes == 2 ? Dtype::kI16 : Dtype::kI8, 1};
}

// The part as [rows, length], with its broadcast rows repeated.
Array RowsOf(Queue& queue, const ops::Concat::Part& part, Words words) {
  const int64_t length = part.length * words.per_element;
  Batch<1> rows = part.rows;
  for (int64_t& stride : rows.strides[0]) stride *= words.per_element;
  if (rows.rank <= 1) {
    const int64_t stride = rows.rank == 0 ? length : rows.strides[0][0];
    return {part.data, words.dtype, {rows.count, length}, {stride, 1}};
  }
  const Array repeated = queue.Empty(words.dtype, {rows.count, length});
  int64_t done = 0;
  ForEachChunk(rows, acl::kMaxRank - 1, [&](const Chunk<1>& chunk) {
    const int64_t count = Product(chunk.dims());
    Store(queue, repeated.Slice(0, done, count).Reshape(Joined(chunk.dims(), {length})),
          chunk.Of(0, part.data, words.dtype, {length}, {1}));
    done += count;
  });
  return repeated;
}

}  // namespace

void Launch(const ops::Concat& op, Queue& queue) {
  const Words words = WordsOf(op.dtype);
  std::vector<Array> parts;
  for (int64_t i = 0; i < op.part_count; ++i) parts.push_back(RowsOf(queue, op.parts[i], words));
  queue.Call(acl::kCat, parts, /*axis=*/1,
             Array::Dense(op.out, words.dtype, {op.rows, op.row_length * words.per_element}));
}

}  // namespace jax_devops::ascend
