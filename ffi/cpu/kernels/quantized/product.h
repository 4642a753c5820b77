// Products with quantized weights, whose layout docs/quantize.md defines. A 32-bit word holds 4 or
// 8 neighbours along K of one column, so each lane takes a column and no sum crosses lanes.
#pragma once

#include "cpu/kernels/gemm/block.h"
#include "ops/quantized_gemm.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::quantized {

using products::kPanel;
using products::kTileRows;
using products::kTileVectors;
using products::Output;

using Words = FloatBits;
using Ints = IntsOf<Floats>;

// Those of a stored panel.
constexpr int kColumns = ops::QuantizedGemm::kPanelColumns;
// A run is this many values along K, or what is left of their group. Its sum is scaled as one.
constexpr int kRun = 32;

struct Weights {
  const uint32_t* values;
  const float* scales;
  int64_t groups, words;  // Words are those of one group in one column.
  int bits;

  int64_t Depth() const { return groups * words * (32 / bits); }
  int64_t Runs() const { return groups * CeilDiv(words, kRun * bits / 32); }
  // The first word and the first scale of column j.
  const uint32_t* Values(int64_t j) const { return values + Offset(j, groups * words); }
  const float* Scales(int64_t j) const { return scales + Offset(j, groups); }
  // For a j at which a panel starts.
  Weights From(int64_t j) const { return {Values(j), Scales(j), groups, words, bits}; }

  static int64_t Offset(int64_t j, int64_t lines) {
    return j / kColumns * lines * kColumns + j % kColumns;
  }
};

// Value i of each word, exactly: its bits become those of a float in which they count as units.
template <int kBits>
JAX_DEVOPS_SIMD Floats Unpack(Words words, int i) {
  const int shift = i * kBits % 16;
  const float base = 1 << (23 - shift);
  const Words field = (i * kBits < 16 ? words : words >> 16) & (((1u << kBits) - 1) << shift);
  return BitCast<Floats>(field | BitCast<uint32_t>(base)) - (base + (1 << (kBits - 1)));
}

// A run of one row of a, rounded to 8 bits.
struct RoundedRun {
  // Bytes, in the order in which they meet the weights: for 4 bits, of each eight the even first.
  int32_t quads[kRun / 4];
  float scale;
  int32_t correction;  // Takes the offset of the stored weights out of a dot product again.
};

// Strips of kTileRows rows lie one after the other, each as [runs, kTileRows].
inline int64_t RoundedIndex(int64_t row, int64_t runs) {
  return row / kTileRows * runs * kTileRows + row % kTileRows;
}

// Writes every kTileRows-th element of `to`.
void RoundRow(products::Address row, const Weights& b, RoundedRun* to);

// What one thread computes: [m, k] @ [k, n], with k > 0 and whole panels.
struct Product {
  const void* a;  // Dense rows of floats, or strips of RoundedRuns for the integer methods.
  Weights b;
  Output output;
  int64_t m, n;
};

// These read the weights where they lie, and unpack them in registers for each few rows.
void ProductByRows(const Product& product);
void ProductOfBytes(const Product& product);
void ProductOfNibbles(const Product& product);
// This dequantizes a block at a time, for gemm's micro-kernel.
void PackedProduct(const Product& product);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::quantized
