#include "gpu/kernels/concat.h"

#include <span>

#include "gpu/launch.h"
#include "gpu/runtime/device.h"

namespace jax_devops::gpu {
namespace {

using Parts = std::span<const ops::Concat::Part>;

// A part whose rows lie evenly apart can share a launch.
bool IsEven(const ops::Concat::Part& part) { return part.rows.rank <= 1; }

void CopyParts(const ops::Concat& op, Parts parts, const Stream& stream) {
  const int bytes = SizeOf(op.dtype);
  // One row has no stride to align.
  int word = Alignment({op.out}, {op.rows > 1 ? op.row_length * bytes : 0});
  for (const auto& part : parts) {
    word = Min(word, Alignment({part.data}, {part.column * bytes, part.length * bytes}));
  }
  const auto words = [&](int64_t elements) { return elements * bytes / word; };
  const int64_t width = words(parts.back().column + parts.back().length - parts[0].column);

  ConcatParams p{};
  p.out = op.out, p.run_rows = op.rows, p.row_length = words(op.row_length);
  p.part_count = parts.size();
  // A tile grows with the number of parts, so that each still fills a round of the block's threads.
  const int round = kConcatThreads * kConcatWords, tile = round * Min(p.part_count, 8);
  p.tile_columns = width <= tile ? width : round;
  p.tile_rows = width <= tile ? tile / width : 1;
  for (int i = 0; i < p.part_count; ++i) {
    const auto& [data, rows, length, column] = parts[i];
    p.parts[i] = {data, words(rows.strides[0][Max(rows.rank - 1, 0)]), words(column), words(length),
                  Divisor(Min<int64_t>(words(length), p.tile_columns))};
  }
  if (!IsEven(parts[0])) {
    Batch<1> runs = parts[0].rows;
    p.run_rows = runs.dims[--runs.rank];
    for (int64_t& stride : runs.strides[0]) stride = words(stride);
    p.runs = Nest(runs);
  }
  const int64_t column_tiles = CeilDiv(width, p.tile_columns),
                row_tiles = CeilDiv(p.run_rows, p.tile_rows);
  p.column_tiles = WideDivisor(column_tiles), p.row_tiles = WideDivisor(row_tiles);
  Launch(stream, {"concat", "concat_" + std::to_string(word)},
         {column_tiles * row_tiles * (op.rows / p.run_rows), kConcatThreads}, p);
}

}  // namespace

void Run(const ops::Concat& op, const Stream& stream) {
  for (Parts rest(op.parts, op.part_count); !rest.empty();) {
    size_t count = 1;
    const size_t most = IsEven(rest[0]) ? Min<size_t>(rest.size(), kConcatParts) : 1;
    while (count < most && IsEven(rest[count])) ++count;
    CopyParts(op, rest.first(count), stream);
    rest = rest.subspan(count);
  }
}

}  // namespace jax_devops::gpu
