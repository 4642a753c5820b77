// A wave's two products: scores from owned and streamed rows, then results from weighted rows.
// Scores turn into the second product's operands without leaving their registers.
#pragma once

#include "gpu/kernels/attention/loads.h"
#include "gpu/kernels/tile/interleaved.h"

namespace jax_devops::gpu::attention {

// kM x kN fragments, of which a lane holds kRows x kColumns sums.
template <class T, int kM, int kN>
struct Sums {
  using L = tile::Layout<T>;
  static constexpr int kRows = kM * L::kRows, kColumns = kN * L::kColumns;
  tile::Accumulator<T> of[kM][kN];

  JAX_DEVOPS_DEVICE float& operator()(int r, int c) {
    return of[r / L::kRows][c / L::kColumns].at[r % L::kRows][c % L::kColumns];
  }
  JAX_DEVOPS_DEVICE static int Row(unsigned r, int lane = LaneIndex()) {
    return L::Row(lane, 0) + (r / L::kRows * kFragment + L::Row(0, r % L::kRows));
  }
  JAX_DEVOPS_DEVICE static int Column(int c) { return FirstColumn() + Step(c); }
  // Comparing a bound less FirstColumn with Step, a constant, needs no register for each column.
  JAX_DEVOPS_DEVICE static int FirstColumn() { return L::Column(LaneIndex(), 0); }
  JAX_DEVOPS_DEVICE static int Step(int c) {
    return c / L::kColumns * kFragment + L::Column(0, c % L::kColumns);
  }
  // Whether this lane speaks for the lanes that share its rows.
  JAX_DEVOPS_DEVICE static bool Leads() { return (LaneIndex() & L::kRowLanes) == 0; }

  template <class Body>
  JAX_DEVOPS_DEVICE void ForEach(Body body) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) body((*this)(r, c), r, c);
    }
  }

  // Calls body(sums, r) with a copy of each of the lane's rows.
  template <class Body>
  JAX_DEVOPS_DEVICE void ForEachRow(Body body) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float row[kColumns];
      Unrolled<kColumns>([&](int c) { row[c] = (*this)(r, c); });
      body(row, r);
    }
  }
};

template <class T, Blocking B>
using Scores = Sums<T, B.fragments, WaveTile<B>::kStreamed / kFragment>;

// Which of the block's rows is the lane's row `r`. It is worked out anew at each `position`.
template <class T, Blocking B>
JAX_DEVOPS_DEVICE int RowInBlock(int r, int position) {
  const unsigned thread = ThreadIndex() + UnhoistableZero(position);
  return WaveTile<B>{thread / kWaveSize}.row + Scores<T, B>::Row(r, thread % kWaveSize);
}

template <class T, Blocking B, int kIndex, class Tile>
JAX_DEVOPS_DEVICE Scores<T, B> Score(const OwnedRows<T, B, kIndex>& owned, const Tile& streamed,
                                     int features) {
  Scores<T, B> scores{};
  const int first = WaveTile<B>().streamed;
  const auto step = [&](int k) {
    tile::OperandA<T> a[B.fragments];
#pragma unroll
    for (int m = 0; m < B.fragments; ++m) a[m] = owned.At(m, k);
#pragma unroll
    for (int n = 0; n < WaveTile<B>::kStreamed / kFragment; ++n) {
      const auto b = tile::LoadB<tile::Major::kDepth>(streamed, first + n * kFragment, k);
#pragma unroll
      for (int m = 0; m < B.fragments; ++m) tile::Mma(scores.of[m][n], a[m], b);
    }
  };
  if constexpr (B.resident || tile::kLoadsBlocks<T>) {
#pragma unroll
    for (int k = 0; k < B.width; k += kFragment) step(k);
  } else {
#pragma nounroll
    for (int k = 0; k < features; k += tile::Layout<T>::kDepth) step(k);
  }
  return scores;
}

// A wave's part of a result. Its columns are interleaved, as tile::LoadInterleavedB has them.
template <class T, Blocking B>
class Results : public Sums<T, B.fragments, WaveTile<B>::kFeatures / kFragment> {
 public:
  template <class Tile>
  JAX_DEVOPS_DEVICE void Add(const Scores<T, B>& weights, const Tile& streamed) {
    const WaveTile<B> wave_tile;
#pragma unroll
    for (int n = 0; n < wave_tile.kStreamed / kFragment; ++n) {
#pragma nounroll
      for (int k = 0; k < kFragment; k += L::kDepth) {
        tile::OperandA<T> a[B.fragments];
#pragma unroll
        for (int m = 0; m < B.fragments; ++m) a[m] = tile::ToOperand(weights.of[m][n], k);
#pragma unroll
        for (int f = 0; f < wave_tile.kFeatures / kFragment; f += kInterleave) {
          const auto b = tile::LoadInterleavedB(streamed, wave_tile.feature + f * kFragment,
                                                wave_tile.streamed + n * kFragment + k);
#pragma unroll
          for (int i = 0; i < B.fragments * kInterleave; ++i) {
            const int m = i / kInterleave, j = i % kInterleave;
            tile::Mma(this->of[m][f + j], a[m], b.of[j]);
          }
          if (kWaveSize == 32 && (f + kInterleave) % 4 == 0) tile::KeepOrder();
        }
      }
    }
  }

  // Stores one of the lane's rows, each sum as `finish` makes it.
  template <class Out, int kCount, class Finish>
  JAX_DEVOPS_DEVICE static void Store(const float (&sums)[kCount], Out* row, int features,
                                      bool aligned, Finish finish) {
    // A lane's neighbouring features, within 16 bytes.
    constexpr int kRun = tile::kLoadsBlocks<T> ? 2 : 4, kPerGroup = kInterleave * L::kColumns;
    // Of the lane's i-th feature: how far it is from the first, and which sum it is.
    const auto step = [](int i) {
      return (i / kPerGroup * kFragment + L::Column(0, i % kPerGroup / kInterleave)) * kInterleave +
             i % kInterleave;
    };
    const auto sum = [&](int i) {
      return sums[i / kPerGroup * kPerGroup + i % kInterleave * L::kColumns +
                  i % kPerGroup / kInterleave];
    };
    const int first = WaveTile<B>().feature + L::Column(LaneIndex(), 0) * kInterleave;
    row += first;
    features -= first;
    if (aligned) {
      Unrolled<kCount / kRun>([&](int i) {
        Vector<float, kRun> run;
        Unrolled<kRun>([&](int j) { run[j] = finish(sum(i * kRun + j)); });
        const auto pack =
            tile::As<Pack<Out, kRun>>(__builtin_convertvector(run, Vector<Out, kRun>));
        if (step(i * kRun) < features) StorePack(row + step(i * kRun), pack);
      });
      return;
    }
#pragma nounroll
    for (int j = 0; j < kRun; ++j) {
      Unrolled<kCount / kRun>([&](int i) {
        Vector<float, kRun> run;
        Unrolled<kRun>([&](int each) { run[each] = sum(i * kRun + each); });
        float chosen = run[0];
        Unrolled<kRun>([&](int each) { chosen = each == j ? run[each] : chosen; });
        const Out element = Out(finish(chosen));
        if (step(i * kRun) < features - j) row[step(i * kRun) + j] = element;
      });
    }
  }

 private:
  using L = tile::Layout<T>;
  static constexpr int kInterleave = tile::kInterleave<T>;
};

}  // namespace jax_devops::gpu::attention
