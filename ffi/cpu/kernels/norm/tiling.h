// Cuts a norm into tiles that stay in the cache between passes, and shares them among threads.
#pragma once

#include "cpu/kernels/norm/tile.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::norms {

// Rows of up to this many bytes make a tile. Between a smaller one's passes, the wait for its
// square roots would cost more than L1 gains.
constexpr int64_t kTileBytes = 32 << 10;
// An x of this many bytes and its result fill a usual L3.
constexpr int64_t kCachedBytes = 16 << 20;
constexpr int64_t kMostTileRows = kChunkRows;
// Each line costs a pass about as much as this many more elements.
constexpr int64_t kLineCost = 16;
// Columns are cut into strips that fit L2, if those are still wide enough to stream from memory.
constexpr int64_t kStripBytes = 256 << 10, kLeastStripRowBytes = 512;
// The tables of a wider strip would crowd L1.
constexpr int64_t kMostStripColumns = 1024;

// An example is a stack of matrices, whose lines of sets are cut into spans.
template <class T, bool kRowSets, bool kRowChannels>
class Tiling {
 public:
  using C = Compute<T>;
  using Tile = norms::Tile<T, kRowSets, kRowChannels>;

  // Where sets are rows, a tile has at least `least_rows`.
  Tiling(const ops::Norm& op, int64_t least_rows)
      : op_(op),
        rows_(kRowChannels ? op.channels
              : kRowSets   ? op.outer
                           : op.positions),
        columns_(kRowChannels ? op.positions : op.channels),
        group_(Tile::kGrouped ? op.channels / op.groups : 1) {
    Fill(ones_, C{1}, kLanes<T>), Fill(zeros_, C{0}, kLanes<T>);
    if (op.outer * op.positions == 0) return;
    span_ = Min(lines(), kRowSets ? RowSpan(least_rows) : ColumnSpan());
    in_memory_ =
        1.0 * op.batch.count * op.outer * op.channels * op.positions > kCachedBytes / sizeof(T);
    cuts_ = CeilDiv(lines(), span_);
    tiles_ = cuts_ * (kRowSets && !kRowChannels ? 1 : op.outer);
  }

  int64_t tiles() const { return tiles_; }  // Of one example.

  // Cuts each example's tiles into `parts` runs. One thread calls, for all tiles of a run in turn,
  // body(tile, the run's index among all, the tile's first channel, its offset in dy).
  template <class Body>
  void ForEachTile(const Pool& pool, int64_t parts, int passes, const Body& body) const {
    const auto run = [&](int64_t begin, int64_t end, const Pool& inner) {
      const Scratch<C> tables(Tile::kTables * RoundUp(span_, kLanes<T>));
      const int64_t each = tiles_ / parts, longer = tiles_ % parts;
      for (int64_t part = begin; part < end;) {
        const int64_t example = part / parts;
        const auto at = op_.batch.At(example);
        for (; part < Min(end, (example + 1) * parts); ++part) {
          const int64_t index = part - example * parts, first = index * each + Min(index, longer);
          for (int64_t i = first; i < first + each + (index < longer); ++i) {
            const int64_t line = i % cuts_ * span_;
            const int64_t offset = i / cuts_ * rows_ * columns_ + line * (kRowSets ? columns_ : 1);
            body(TileAt(at, offset, line, inner, tables.data()), part, Tile::kGrouped ? line : 0,
                 at[op_.kDy] + offset);
          }
        }
      }
    };
    if (tiles_ == 0) return;
    // Threads take whole tiles, unless sharing each one's rows keeps clearly more of them busy.
    constexpr double kClearly = 1.25;
    const int64_t count = op_.batch.count * parts;
    const double pass_cost = Tile::kPassCost * span_ * ((kRowSets ? columns_ : rows_) + kLineCost);
    const double cost = pass_cost * passes * tiles_ / parts;
    const double busy = 1.0 * count / CeilDiv(count, UsefulThreads(pool, cost * count));
    const int64_t shares = kRowSets ? span_ : CeilDiv(rows_, kChunkRows);
    if (Min<int64_t>(UsefulThreads(pool, pass_cost), shares) > kClearly * busy) {
      return run(0, count, pool);
    }
    ParallelRanges(pool, count, cost, [&](int64_t begin, int64_t end) { run(begin, end, Pool{}); });
  }

 private:
  int64_t lines() const { return kRowSets ? rows_ : columns_; }

  int64_t RowSpan(int64_t least) const {
    const int64_t rows = Clamp<int64_t>(kTileBytes / sizeof(T) / columns_, least, kMostTileRows);
    const int64_t unit = group_ == 1 && rows > kLanes<T> ? kLanes<T> : group_;
    return Max(rows - rows % unit, unit);
  }

  int64_t ColumnSpan() const {
    const int64_t fitting = kStripBytes / sizeof(T) / rows_;
    const bool streams = fitting * int64_t{sizeof(T)} >= kLeastStripRowBytes;
    const int64_t most = streams ? Min(fitting, kMostStripColumns) : kMostStripColumns;
    int64_t unit = group_;  // Whole sets, and if they are narrow enough whole vectors.
    while (unit % kLanes<T> && 2 * unit <= most) unit *= 2;
    return RoundUp(CeilDiv(columns_, CeilDiv(columns_, most)), unit);
  }

  JAX_DEVOPS_SIMD Tile TileAt(const Batch<5>::Offsets& at, int64_t offset, int64_t line,
                              const Pool& pool, C* tables) const {
    const int64_t count = Min(span_, lines() - line);
    const auto vector = [&](const void* data, int array, const C* absent) {
      if (!data) return ChannelTable<C>{absent, 0};
      return ChannelTable<C>{static_cast<const C*>(data) + at[array] + (Tile::kGrouped ? line : 0),
                             -1};
    };
    return {.op = op_,
            .pool = pool,
            .x = static_cast<const T*>(op_.x) + at[op_.kX] + offset,
            .out = op_.out ? static_cast<T*>(op_.out) + at[op_.kOut] + offset : nullptr,
            .rows = kRowSets ? count : rows_,
            .columns = kRowSets ? columns_ : count,
            .stride = columns_,
            .group = group_,
            .ahead = (kRowSets ? span_ : kBlockRows) * columns_,
            .in_memory = in_memory_,
            .scale = vector(op_.scale, op_.kScale, ones_),
            .bias = vector(op_.bias, op_.kBias, zeros_),
            .tables = tables,
            .width = RoundUp(span_, kLanes<T>)};
  }

  const ops::Norm& op_;
  int64_t rows_, columns_, group_, span_ = 0, cuts_ = 0, tiles_ = 0;
  bool in_memory_ = false;
  alignas(kVectorBytes) C ones_[kLanes<T>], zeros_[kLanes<T>];
};

// Calls body(tiling) with the Tiling that suits the op.
template <class Body>
void WithTiling(const ops::Norm& op, int64_t least_rows, const Body& body) {
  WithFloatType(op.dtype, [&]<class T>() {
    if (op.channels_last) return body(Tiling<T, false, false>(op, 1));
    if (!op.per_position) return body(Tiling<T, true, true>(op, 1));
    if (op.positions != 1) return body(Tiling<T, false, true>(op, 1));
    body(Tiling<T, true, false>(op, least_rows));
  });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::norms
