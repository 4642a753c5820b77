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
  p.out = op.out, p.row_count = op.rows, p.row_length = words(op.row_length);
  p.part_count = parts.size();
  // Narrow parts get taller tiles, so that each still fills a round of the block's threads.
  const int round = kConcatThreads * kConcatWords;
  p.tile_columns = Min<int64_t>(width, round);
  p.tile_rows = width > round ? 1 : round * Min(p.part_count, 8) / width;
  const int64_t column_tiles = CeilDiv(width, p.tile_columns);
  p.column_tiles = WideDivisor(column_tiles);
  p.rows.outer_strides[0] = 1;
  for (int i = 0; i < p.part_count; ++i) {
    const auto& part = parts[i];
    const int64_t length = words(part.length);
    p.parts[i] = {part.data, words(part.rows.strides[0][0]), words(part.column), length,
                  Divisor(Min<int64_t>(length, p.tile_columns))};
  }
  if (!IsEven(parts[0])) {
    Batch<1> rows = parts[0].rows;
    for (int64_t& stride : rows.strides[0]) stride = words(stride);
    p.rows = Nest(rows);
    p.parts[0].stride = 1;
  }
  Launch(stream, {"concat", "concat_" + std::to_string(word)},
         {column_tiles * CeilDiv(op.rows, p.tile_rows), kConcatThreads}, p);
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
