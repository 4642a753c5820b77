// The tile choices of gemm and conv, for kernels and launchers alike.
#pragma once

#include "gpu/grid.h"
#include "gpu/kernels/tile/layout.h"

namespace jax_devops::gpu::product {

inline constexpr int kThreads = 256;

// All tiles are tall; a wide product is computed as its transpose. kPlain serves what 16-byte
// loads cannot, and float64.
enum class TileKind { kLarge, kSmall, kSkinny, kPlain };

// What the choice depends on.
struct Target {
  int wave_size;
  bool async_copies;
  bool has_matrix_unit;  // For 16-bit floats.
};

struct TileShape {
  int rows, columns, depth;
  int wave_rows;  // The block's waves form a grid with this many rows.
  int stages;     // Tiles of A and B in shared memory. With 1, the next waits in registers.
  int resident;   // Blocks that are meant to share a compute unit.
};

constexpr TileShape ShapeOf(TileKind kind, int element_bytes, Target target) {
  const int waves = kThreads / target.wave_size;
  // Async stages stay within 99 KB, which every NVIDIA GPU since sm_80 gives a block. A single one
  // stays within 32 KB, so that two blocks share an AMD compute unit.
  const auto stages = [&](int count) { return target.async_copies ? count : 1; };
  const int large_resident = target.async_copies ? 1 : 2;
  switch (kind) {
    case TileKind::kLarge:
      // 128 sums a thread leave room for a matrix unit's operands, but not for plain arithmetic's.
      if (element_bytes == 2 && target.has_matrix_unit) {
        return {256, 128, 32, waves / 2, stages(3), large_resident};
      }
      return {128, 128, 64 / element_bytes, 2, stages(4), large_resident};
    case TileKind::kSmall:
      return {128, 64, 128 / element_bytes, waves / 2, stages(3), 2};
    case TileKind::kSkinny:
      return {128, 16, 128 / element_bytes, waves, stages(4), 2};
    default:
      return {64, 64, 16, 2, 1, 2};
  }
}

// The size of a padded tile that may lie either way.
constexpr int EitherWayBytes(int rows, int columns, int element_bytes) {
  return rows * columns * element_bytes + 16 * Max(rows, columns);
}

// The epilogue reuses the operands' memory for one row of fragments at a time.
constexpr int SharedBytes(TileShape tile, int element_bytes) {
  const int stage = EitherWayBytes(tile.rows, tile.depth, element_bytes) +
                    EitherWayBytes(tile.columns, tile.depth, element_bytes);
  return Max(tile.stages * stage,
             EitherWayBytes(tile.wave_rows * tile::kFragment, tile.columns, Max(element_bytes, 4)));
}

}  // namespace jax_devops::gpu::product
