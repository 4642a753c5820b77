// How attention is cut into blocks, as a function that kernels and launchers both evaluate.
//
// A block owns some rows of one side (queries, or keys for dk and dv) and streams tiles of the
// other side through LDS. Its four waves divide the owned rows, the features of the result and the
// rows of each tile among them.
#pragma once

#include "gpu/family.h"
#include "gpu/grid.h"

namespace jax_devops::gpu::attention {

enum class Pass { kForward, kDecode, kBackward };

// One per SIMD of a compute unit.
inline constexpr int kWaves = 4;

// Heads are padded with zeros to 64, 128 or 256 features.
inline constexpr int kLeastWidth = 64, kMostWidth = 256;

// Fewer queries and keys than this keep their sums and differences within 32 bits. Row strides
// have the same limit; the offsets made of both have 64 bits.
inline constexpr int kMostRows = 1 << 29;

// Going backward, LDS starts with the addresses that a block seldom needs.
inline constexpr int kBlockStateBytes = 160;

struct Blocking {
  int element_bytes, width;
  int owned;         // Operands whose rows the block owns: q, or also dout.
  int slots;         // Tiles in LDS. With one, the next tile waits in registers.
  int tile;          // Streamed rows per step.
  int fragments;     // Of 16 owned rows, per wave. Each tile read from LDS serves them all.
  int column_waves;  // These repeat each other's scores: a last resort when LDS is short.
  int key_waves;     // These keep separate sums, which another kernel merges.
  bool resident;     // The owned rows live in registers, not in LDS.

  constexpr int row_waves() const { return kWaves / column_waves / key_waves; }
  constexpr int rows() const { return row_waves() * fragments * 16; }

  // LDS holds the slots, the owned rows and, going backward, three statistics for each query.
  constexpr int row_bytes() const { return width * element_bytes + 16; }
  constexpr int statistics() const { return owned == 2 ? Max(rows(), tile) : 0; }
  constexpr int state_bytes() const { return owned == 2 ? kBlockStateBytes : 0; }
  constexpr int shared_bytes() const {
    return (slots * tile + (resident ? 0 : owned * rows())) * row_bytes() + 12 * statistics() +
           state_bytes();
  }
};

// sm_86 and sm_89 give a block 99 KB, and AMD's GPUs 64 KB or more.
constexpr int MostSharedBytes(Family family) {
  return (family == Family::kNvidia ? 99 : 64) * 1024;
}

constexpr Blocking BlockingOf(Family family, int element_bytes, int width, Pass pass) {
  const bool nvidia = family == Family::kNvidia, cdna = family == Family::kCdna;
  const bool matrix_unit = cdna || (element_bytes == 2 && family != Family::kRdna2);
  const bool backward = pass == Pass::kBackward;
  const int bytes = width * element_bytes;
  Blocking b{element_bytes, width, backward ? 2 : 1, nvidia ? 2 : 1, 64, 1, 1, 1, false};

  if (pass == Pass::kDecode) {
    // Each wave takes 16 keys of a tile, which is at most 16 KB where that leaves two such waves.
    b.key_waves = bytes <= 256 ? 4 : 2;
    b.column_waves = kWaves / b.key_waves;
    b.tile = 16 * b.key_waves;
    return b;
  }

  // A wave's sums get 128 registers per lane on NVIDIA and 64 on AMD, where staging needs some too.
  if (width <= (nvidia || cdna ? 128 : 64) && family != Family::kRdna3) b.fragments = 2;
  // Scores, and going backward their gradients, get most of the rest.
  if (backward || !matrix_unit || bytes > 256 || !(nvidia || cdna)) b.tile = 32;
  if (bytes > 512 || (backward && !(nvidia || cdna) && b.fragments == 2)) b.tile = 16;
  // RDNA 3 holds every operand twice, and RDNA 2 in float32.
  if ((family == Family::kRdna2 || family == Family::kRdna3) && width == 256) b.tile = 16;
  // CDNA has twice the registers and half the LDS per lane.
  b.resident = cdna || (matrix_unit && !backward && width <= (nvidia ? 64 : 128));

  while (b.shared_bytes() > MostSharedBytes(family)) {
    if (b.fragments > 1) {
      b.fragments = 1;
    } else if (b.tile > 16) {
      b.tile /= 2;
    } else {
      b.column_waves *= 2;
    }
  }
  return b;
}

}  // namespace jax_devops::gpu::attention
