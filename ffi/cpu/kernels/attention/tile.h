// What the forward and the backward pass do to a tile of scores.
//
// A tile is transposed: a line per key, and a lane per query. Maxima and sums then never cross
// lanes, and keys and values are only broadcast, so they need no transposing and any head size
// runs at full speed.
#pragma once

#include "cpu/kernels/attention/rows.h"
#include "cpu/kernels/gemm/pairs.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention {

// With four lines, the accumulators fill 12 of 16 registers, or 16 of 32.
constexpr int kTileVectors = kRegisters == 16 ? 3 : 4;
template <class C>
constexpr int64_t kTileRows = kTileVectors * kLanes<C>;
// Keys per tile: its scores stay in L1 beside the block of keys or values that streams past.
constexpr int64_t kKeyBlock = kVectorBytes == 64 ? 64 : 96;
// Multiply may compute this many lines at once, so its buffers hold a multiple of it.
constexpr int64_t kLineMultiple = 16;

// The distance between copied rows: an odd number of cache lines, so that a column of them spreads
// over all of L1's sets.
template <class C>
constexpr int64_t PitchFor(int64_t features) {
  return (RoundUp(features, kLineMultiple) * sizeof(C) / 64 | 1) * 64 / sizeof(C);
}

template <class C>
struct Lines {
  C* data;
  int64_t pitch;

  C* operator[](int64_t line) const { return data + line * pitch; }
  Lines From(int64_t line, int64_t lane) const { return {data + line * pitch + lane, pitch}; }
};

// Element [i, j] is data[i * line + j * step].
template <class C>
struct Scalars {
  const C* data;
  int64_t line, step;
};

template <class C>
Scalars<C> Across(Lines<C> lines) {
  return {lines.data, lines.pitch, 1};
}
template <class C>
Scalars<C> Down(Lines<C> lines) {
  return {lines.data, 1, lines.pitch};
}

struct Extent {
  int64_t lines, depth, lanes;
};

// Up to kTileRows queries.
template <class C>
struct Tile {
  Row rows[kTileRows<C>];  // The last one is repeated to fill its vector.
  int64_t count;
  Span seen, clear;  // No row sees a key outside the first, and all see the second.
  bool has_holes;    // Whether a mask hides keys within some row's span.

  void Describe(const Head& head, int64_t first, int64_t available);
  // The same for a tile whose first `available` rows are already in place.
  void Summarize(int64_t available);

  // to[j][r] = factor * from[rows[r].*start + j], for j < width. Writes whole vectors of lines.
  void Gather(Lines<C> to, Array from, int64_t Row::* start, int64_t width, C factor) const;

  // Applies a softcap to the scores of so many keys, and stores its slopes unless those are null.
  void Cap(Lines<C> scores, int64_t keys, double softcap, Lines<C> slopes = {}) const;

  // Adds the bias to the scores of keys [first, first + keys), and sets unseen ones to -inf.
  void Restrict(Lines<C> scores, const ops::AttentionInputs& op, int64_t first, int64_t keys) const;
};

// One step of the online softmax for one vector of rows. Turns the scores into weights, and returns
// the factor by which earlier weights shrink.
template <class C>
Vec<C> Weigh(Lines<C> scores, int64_t keys, Vec<C>& peak, Vec<C>& sum) {
  Vec<C> even = peak, odd = Max(Load(scores[keys - 1]), peak);
  for (int64_t j = 0; j + 1 < keys; j += 2) {
    even = Max(Load(scores[j]), even);
    odd = Max(Load(scores[j + 1]), odd);
  }
  const Vec<C> new_peak = Max(even, odd), shift = Shift(new_peak);
  const Vec<C> keep = ExpNoOverflow(peak - shift);
  Vec<C> added{};
  for (int64_t j = keys; j % kExpChains; ++j) Store(scores[j], Splat(-kInfinity<C>));
  for (int64_t j = 0; j < keys; j += kExpChains) {
    Vec<C> weights[kExpChains];
    for (int c = 0; c < kExpChains; ++c) weights[c] = Load(scores[j + c]) - shift;
    ExpNoOverflow(weights);
    for (int c = 0; c < kExpChains; ++c) Store(scores[j + c], weights[c]);
    added += (weights[0] + weights[1]) + (weights[2] + weights[3]);
  }
  peak = new_peak;
  sum = Fma(sum, keep, added);
  return keep;
}

template <class C>
constexpr bool kMayPair = products::kMayPair && std::is_same_v<C, float>;

template <class C>
struct Matrices {
  // c = a @ b, or c * keep + a @ b with a factor for each lane. Lanes are rounded up to whole
  // vectors and lines towards kLineMultiple; what lands there is never used.
  static void Multiply(Lines<C> c, Scalars<C> a, Lines<C> b, Extent extent,
                       const C* keep = nullptr);

  // The same with bfloat16 pairs in `a` and `b`, each of which counts once in the depth.
  static void MultiplyPairs(Lines<C> c, Scalars<C> a, Lines<C> b, Extent extent,
                            const C* keep = nullptr);

  // Copies rows that lie `stride` apart, and fills their last vector with 0.
  static void Copy(Lines<C> to, Array from, int64_t stride, int64_t rows, int64_t width);

  // to[r][j] = from[j][r] for one vector of lanes, and whole vectors of lines.
  static void Untranspose(Lines<C> to, Lines<C> from, int64_t lines);
};

// Hands out the parts of one block of scratch memory.
template <class C>
class Arena {
 public:
  explicit Arena(C* memory) : next_(memory) {}
  Lines<C> Take(int64_t lines, int64_t pitch) {
    next_ += lines * pitch;
    return {next_ - lines * pitch, pitch};
  }

 private:
  C* next_;
};

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention
