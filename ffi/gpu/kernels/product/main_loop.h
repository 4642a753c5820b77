// A block's product of two streams of tiles, which gemm, conv and conv's gradients all run.
//
// Which way an operand lies is a run-time value, the same in all threads, so one kernel serves all
// four transposes.
#pragma once

#include "gpu/kernels/product/params.h"
#include "gpu/kernels/product/tiles.h"
#include "gpu/kernels/tile/fragment.h"

namespace jax_devops::gpu::product {

using tile::kFragment;
using tile::Side;

template <class T, int kOuter, int kDepth>
union OperandTile {
  tile::LdsTile<T, kOuter, kDepth> depth_major;
  tile::LdsTile<T, kDepth, kOuter> outer_major;

  JAX_DEVOPS_DEVICE T* data() { return depth_major.data; }
  JAX_DEVOPS_DEVICE static int Pitch(Major major) {
    return (major == Major::kDepth ? kDepth : kOuter) + kPackSize<T>;
  }
};

template <class Element, TileKind kKind>
struct Block {
  using T = Element;
  static constexpr bool kLarge = kKind == TileKind::kLarge, kPlain = kKind == TileKind::kPlain;
  static constexpr TileShape kShape = ShapeOf(kKind, sizeof(T), kFamily);
  static constexpr int kRows = kShape.rows, kColumns = kShape.columns, kDepth = kShape.depth;
  static constexpr bool kAsync = kShape.stages > 1;
  static constexpr int kWaveRows = kShape.wave_rows;
  static constexpr int kWaveColumns = kThreads / kWaveSize / kWaveRows;
  // Waves take fragments in turn, so that the waves' i-th fragments form a solid band of the tile.
  static constexpr int kBandRows = kWaveRows * kFragment, kBandColumns = kWaveColumns * kFragment;
  static constexpr int kDown = kRows / kBandRows, kAcross = kColumns / kBandColumns;
  static constexpr int kStepTerms = tile::Layout<T>::kDepth, kSteps = kDepth / kStepTerms;

  struct Stage {
    OperandTile<T, kRows, kDepth> a;
    OperandTile<T, kColumns, kDepth> b;
  };
  static_assert(kShape.stages * sizeof(Stage) <= SharedBytes(kShape, sizeof(T)));

  struct Operands {
    tile::OperandA<T> a[kDown];
    tile::OperandB<T> b[kAcross];
  };
  struct Sums {
    tile::Accumulator<T> of[kDown][kAcross];
  };

  JAX_DEVOPS_DEVICE static int WaveRow() { return unsigned(WaveIndex()) % kWaveRows * kFragment; }
  JAX_DEVOPS_DEVICE static int WaveColumn() {
    return unsigned(WaveIndex()) / kWaveRows * kFragment;
  }
};

// The part of a Product that one block computes.
struct Work {
  int64_t row, column, term, terms;
  int64_t slice;  // example * splits + split
  LoopNest<Product::kArrays>::Offsets offsets;
};

template <class B>
JAX_DEVOPS_DEVICE Work FindWork(const Product& p) {
  int64_t index = BlockIndex(p.grid);
  if constexpr (B::kLarge) index = tile::Afresh(index);
  Work work;
  const int64_t in_band = p.band_height.Peel(index);
  work.column = p.column_tiles.Peel(index) * B::kColumns;
  work.row = (p.bands.Peel(index) * p.band_height.value + in_band) * B::kRows;
  work.slice = index;
  work.term = p.splits.Peel(index) * p.split_terms;
  work.terms = Min(p.split_terms, p.k - work.term);
  work.offsets = p.batch.At(index);
  return work;
}

template <int kSpacing, class T, Side kSide, int kCount, class Tile>
JAX_DEVOPS_DEVICE void ReadFragments(tile::Operand<T, kSide> (&fragments)[kCount], const Tile& from,
                                     Major major, int first, int k) {
  if (major == Major::kDepth) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      fragments[i] =
          tile::LoadOperand<kSide, Major::kDepth>(from.depth_major, first + i * kSpacing, k);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      fragments[i] =
          tile::LoadOperand<kSide, Major::kOuter>(from.outer_major, first + i * kSpacing, k);
    }
    // Otherwise the compiler joins the two branches' last loads into narrow ones that conflict.
    tile::KeepOrder();
  }
}

// Loaders copy their next tile with Start(tile, terms) and Finish(tile, terms), where `terms` of
// its depth are left to sum. Only Finish, or an async copy, writes the tile.
template <class B, class LoaderA, class LoaderB>
class MainLoop {
 public:
  JAX_DEVOPS_DEVICE MainLoop(LoaderA a, LoaderB b, int64_t terms) : a_(a), b_(b), unread_(terms) {}

  // Leaves shared memory free for the epilogue.
  JAX_DEVOPS_DEVICE typename B::Sums Run() {
    if constexpr (kStages == 1) {
      RunThroughRegisters();
    } else {
      Stage& first = *DynamicShared<Stage>();
      if constexpr (!LoaderA::kAsync) a_.Start(first.a, Terms());
      if constexpr (!LoaderB::kAsync) b_.Start(first.b, Terms());
      if constexpr (tile::kHasMatrixUnit<typename B::T>) {
        RunAsyncReadingAhead();
      } else {
        RunAsync();
      }
    }
    return sums_;
  }

 private:
  using Stage = typename B::Stage;
  using Operands = typename B::Operands;
  static constexpr int kStages = B::kShape.stages;
  static_assert(B::kAsync || !(LoaderA::kAsync || LoaderB::kAsync),
                "an async copy would overwrite a single stage while it is read");

  // The next tile's loads are in flight while this one is multiplied.
  JAX_DEVOPS_DEVICE void RunThroughRegisters() {
    Stage& stage = *DynamicShared<Stage>();
    Start(stage);
    while (unread_ > 0) {
      Finish(stage);
      Barrier();
      Start(stage);
#pragma nounroll
      for (int step = 0; step < B::kSteps; ++step) Multiply(Read(stage, step));
      Barrier();
    }
  }

  // All stages but one are in flight. Plain arithmetic has large operands, which fit only if they
  // are used as they arrive; so the choice of how to read them lies outside the steps.
  JAX_DEVOPS_DEVICE void RunAsync() {
    Stage* const stages = DynamicShared<Stage>();
#pragma nounroll
    for (int i = 0; i < kStages - 1; ++i) Copy(stages[i]);
    int reading = 0, writing = kStages - 1;
#pragma nounroll
    while (unread_ > -(kStages - 1) * B::kDepth) {
      tile::AwaitCopies<kStages - 2>();
      Barrier();
      Copy(stages[writing]);
#pragma unroll
      for (int way = 0; way < 4; ++way) {
        const Major a = Major(way / 2), b = Major(way % 2);
        if (a != a_.major() || b != b_.major()) continue;
#pragma nounroll
        for (int step = 0; step < B::kSteps; ++step) Multiply(Read(stages[reading], step, a, b));
      }
      writing = reading;
      reading = reading == kStages - 1 ? 0 : reading + 1;
    }
    tile::AwaitCopies<0>();
    Barrier();
  }

  // The same for a matrix unit. Fragments are read one step ahead, across the barrier too, so that
  // it has work while a wave waits.
  JAX_DEVOPS_DEVICE void RunAsyncReadingAhead() {
    static_assert(B::kSteps % 2 == 0);
    Stage* const stages = DynamicShared<Stage>();
#pragma nounroll
    for (int i = 0; i < kStages - 1; ++i) Copy(stages[i]);
    tile::AwaitCopies<kStages - 2>();
    Barrier();
    int reading = 0, writing = kStages - 1;
    Operands operands[2];
    operands[0] = Read(stages[0], 0);
#pragma nounroll
    while (unread_ > -(kStages - 1) * B::kDepth) {
#pragma unroll
      for (int step = 0; step < B::kSteps; ++step) {
        if (step == B::kSteps - 1) {
          tile::AwaitCopies<kStages - 2>();
          Barrier();
          writing = reading;
          reading = reading == kStages - 1 ? 0 : reading + 1;
        }
        operands[(step + 1) % 2] = Read(stages[reading], (step + 1) % B::kSteps);
        Multiply(operands[step % 2]);
        if (step == 0) Copy(stages[writing]);
      }
    }
    tile::AwaitCopies<0>();
    Barrier();
  }

  JAX_DEVOPS_DEVICE int Terms() const { return static_cast<int>(Min<int64_t>(unread_, B::kDepth)); }
  JAX_DEVOPS_DEVICE void Start(Stage& stage) {
    a_.Start(stage.a, Terms());
    b_.Start(stage.b, Terms());
  }
  JAX_DEVOPS_DEVICE void Finish(Stage& stage) {
    a_.Finish(stage.a, Terms());
    b_.Finish(stage.b, Terms());
    unread_ -= B::kDepth;
  }
  // A loader that goes through registers starts a tile early, so that it never waits for memory.
  JAX_DEVOPS_DEVICE void Copy(Stage& stage) {
    if constexpr (LoaderA::kAsync) a_.Start(stage.a, Terms());
    if constexpr (LoaderB::kAsync) b_.Start(stage.b, Terms());
    Finish(stage);
    if constexpr (!LoaderA::kAsync) a_.Start(stage.a, Terms());
    if constexpr (!LoaderB::kAsync) b_.Start(stage.b, Terms());
    tile::CommitCopies();
  }

  JAX_DEVOPS_DEVICE Operands Read(const Stage& stage, int step) const {
    return Read(stage, step, a_.major(), b_.major());
  }
  JAX_DEVOPS_DEVICE Operands Read(const Stage& stage, int step, Major a, Major b) const {
    Operands operands;
    const int k = step * B::kStepTerms;
    ReadFragments<B::kBandRows>(operands.a, stage.a, a, wave_row_, k);
    ReadFragments<B::kBandColumns>(operands.b, stage.b, b, wave_column_, k);
    return operands;
  }

  JAX_DEVOPS_DEVICE void Multiply(const Operands& operands) {
#pragma unroll
    for (int i = 0; i < B::kDown; ++i) {
#pragma unroll
      for (int j = 0; j < B::kAcross; ++j) tile::Mma(sums_.of[i][j], operands.a[i], operands.b[j]);
    }
  }

  LoaderA a_;
  LoaderB b_;
  int64_t unread_;  // Terms that no Finish has reached. Tiles past the end are zeros.
  const int wave_row_ = B::WaveRow(), wave_column_ = B::WaveColumn();
  typename B::Sums sums_ = {};
};

// Multiplies the loaders that make_a(major) and make_b(major) give. A large async tile gets a copy
// of the loop for each pair of majors: constant addresses are worth 11% on an H200.
template <class B, class MakeA, class MakeB>
JAX_DEVOPS_DEVICE typename B::Sums Multiply(const Product& p, const Work& work, MakeA make_a,
                                            MakeB make_b) {
  const auto run = [&](Major a, Major b) __attribute__((always_inline)) {
    return MainLoop<B, decltype(make_a(a)), decltype(make_b(b))>(make_a(a), make_b(b), work.terms)
        .Run();
  };
  if constexpr (B::kAsync && B::kLarge) {
    constexpr Major kDepth = Major::kDepth, kOuter = Major::kOuter;
    if (p.a_major == kDepth) return p.b_major == kDepth ? run(kDepth, kDepth) : run(kDepth, kOuter);
    return p.b_major == kDepth ? run(kOuter, kDepth) : run(kOuter, kOuter);
  } else {
    return run(p.a_major, p.b_major);
  }
}

}  // namespace jax_devops::gpu::product
