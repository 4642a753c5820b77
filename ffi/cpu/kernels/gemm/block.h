// The product of two blocks that fit the caches, which gemm and most convolutions are made of.
//
// A tile of kTileRows x kTileVectors registers holds sums. Each step along the summed axis loads
// one row of a packed panel of the right operand, and broadcasts one element from each row of the
// left. Tiles sweep left to right, so a strip of the left operand stays in L1 while the packed
// block streams from L2. Only the first few strips go down one panel at a time, packing the next.
#pragma once

#include "cpu/kernels/gemm/lookahead.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {

// 12 of 16 registers, or 24 of 32: the rest hold a row of the panel and a broadcast.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
template <class F>
constexpr int kPanel = kTileVectors * kLanes<F>;

// A strip of this depth takes a third of L1, and makes the start and end of a tile cheap.
template <class F>
constexpr int64_t kBlockDepth = 2048 / sizeof(F);
// Half the L2 of common CPUs that have this vector size.
constexpr int64_t kBlockBytes = kVectorBytes == 64 ? 512 << 10 : 256 << 10;

// The most columns of a packed block of this depth.
template <class F>
int64_t BlockColumns(int64_t depth) {
  constexpr int64_t kMost = 512;  // Bounds the partial sums.
  return Clamp<int64_t>(kBlockBytes / sizeof(F) / Max(depth, 1), kPanel<F>, kMost) / kPanel<F> *
         kPanel<F>;
}

// Element [i, k] is data[(rows ? rows[i] : i * stride) + steps[k]]. With tables of offsets, a
// convolution reads its windows where they lie.
template <class F>
struct Left {
  const F* data;
  int64_t stride;
  const int64_t* rows;
  const int64_t* steps;
};

// 0, 1, 2 and so on up to kBlockDepth: the steps along a contiguous row.
const int64_t* UnitSteps();

// The source of panels whose packing is left to Multiply, which hides it behind the sums of the
// panel before. Row k is contiguous, and starts at start + rows[k].
struct Unpacked {
  // How many rows ahead of the copy memory is prefetched. The table goes on into the next panel.
  static constexpr int kAhead = 32;

  Address start;
  int64_t* rows = nullptr;  // Room for depth + kAhead; null to have everything packed at once.
};

struct ByteRange {
  const char* start = nullptr;
  int64_t count = 0;
};

// [depth, columns] as panels of kPanel columns, each [depth, width]. The last panel is filled up
// to whole vectors with zeros.
template <class F>
struct Panels {
  F* data;
  int64_t depth, columns;
  Unpacked unpacked = {};
  bool paired = false;  // See pairs.h.
  // Of panels that were packed ahead of time: their rows that are not part of this block, whether
  // they are yet to come from memory, and the panel that is likely to be read after the last.
  int64_t above = 0, below = 0;
  bool cold = false;
  ByteRange next = {};

  static int64_t Size(int64_t depth, int64_t columns) {
    return depth * RoundUp(columns, kLanes<F>);
  }
  // Of the panel that starts at column j.
  F* Panel(int64_t j) const { return data + j * (above + depth + below) + above * Width(j); }
  int64_t Width(int64_t j) const { return Min(RoundUp(columns - j, kLanes<F>), kPanel<F>); }
  ByteRange Bytes(int64_t j) const {
    return {reinterpret_cast<const char*>(Panel(j)), depth * Width(j) * int64_t{sizeof(F)}};
  }

  // Fills `count` rows, from row `first` on, or notes them in `unpacked`. Rows come in order.
  void Pack(const Matrix& from, int64_t first, int64_t count);
  // Pairs rows that lie `distance` apart, in place.
  void Pair(int64_t distance);
};

// Whether a left operand of that many rows has enough whole tiles to pack the right one in.
bool HidesPacking(int64_t rows, Dtype dtype);

// Partial sums, in rows of whole vectors.
template <class F>
struct Sums {
  F* data;
  int64_t stride;
  bool started = false;  // Whether they hold anything yet.
};

// Adds left @ right to the sums. With an output, the totals go there instead, and the sums are left
// undefined. A caller that copies the left operand can have its `next` source fetched meanwhile,
// and any caller the source of its `next_right` operand.
template <class F>
void Multiply(const Left<F>& left, int64_t rows, const Panels<F>& right, const Sums<F>& sums,
              const Output* output = nullptr, Lookahead next = {}, ColumnLookahead next_right = {});

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
