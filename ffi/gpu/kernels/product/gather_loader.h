#pragma once

#include "gpu/kernels/product/main_loop.h"

namespace jax_devops::gpu::product {

template <class T>
class ElementCopy {
 public:
  JAX_DEVOPS_DEVICE void Start(T*, const T* from, bool valid) { value_ = valid ? *from : T(0); }
  JAX_DEVOPS_DEVICE void Finish(T* to) const { *to = value_; }

 private:
  T value_;
};

// Streams the tiles of one side of a Gather, in runs of kRun elements that are neighbours in
// memory. Whichever way the tile lies, a thread copies one term of several rows or columns: it
// finds those once, and splits only one index per tile.
template <class T, int kRun, class Index, int kAxes, Side kSide, int kOuter, int kDepth>
class GatherLoader {
 public:
  static constexpr bool kAsync = tile::kAsyncCopies && kRun > 1;
  using Tile = OperandTile<T, kOuter, kDepth>;

  JAX_DEVOPS_DEVICE GatherLoader(const Gather<Index, kAxes>& gather, const T* array, Major major,
                                 int64_t first_outer, int64_t size, int64_t first_term)
      : gather_(gather), major_(major) {
    constexpr unsigned kTermRuns = kDepth / kRun, kOuterRuns = kOuterStep / kRun;
    const bool by_depth = major == Major::kDepth;
    const int outer = by_depth ? ThreadIndex() / kTermRuns : ThreadIndex() % kOuterRuns * kRun;
    k_ = by_depth ? ThreadIndex() % kTermRuns * kRun : ThreadIndex() / kOuterRuns;
    place_ = by_depth ? outer * Tile::Pitch(major) + k_ : k_ * Tile::Pitch(major) + outer;
    term_ = first_term + k_;
    outers_ = Min<int64_t>(size - first_outer, kOuter) - outer;
    if constexpr (kSide == Side::kB) {
      starts_[0].address = array + (first_outer + outer) * gather.b_column;
    } else {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const auto row = Split<Index>(first_outer + outer + i * kOuterStep, gather.rows.radix);
        starts_[i].address = array + gather.origin + Early(row.Dot(gather.rows.offset));
#pragma unroll
        for (int axis = 0; axis < kAxes; ++axis) {
          starts_[i].position[axis] =
              Early(gather.start[axis] +
                    Along(axis, row, !gather.taps_are_terms) * gather.rows.along[axis]);
        }
        if (i * kOuterStep >= outers_) starts_[i].position[0] = kFarOutside;
      }
    }
  }

  JAX_DEVOPS_DEVICE Major major() const { return major_; }

  JAX_DEVOPS_DEVICE void Start(Tile& tile, int terms) {
    const auto term = Split(term_, gather_.terms.radix);
    term_ += kDepth;
    if constexpr (kSide == Side::kB) {
      const T* from = starts_[0].address + term.Dot(gather_.b_terms);
      const int outers = k_ < terms ? outers_ : 0;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        copies_[i].Start(Place(tile, i), from + i * kOuterStep * gather_.b_column,
                         i * kOuterStep < outers);
      }
    } else {
      const int64_t offset = term.Dot(gather_.terms.offset);
      Index moved[kAxes];
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis) {
        moved[axis] = Along(axis, term, gather_.taps_are_terms) * gather_.terms.along[axis];
      }
      if (k_ >= terms) moved[0] = kFarOutside;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        bool inside = true;
#pragma unroll
        for (int axis = 0; axis < kAxes; ++axis) {
          inside &= Below(starts_[i].position[axis] + moved[axis], gather_.size[axis]);
        }
        copies_[i].Start(Place(tile, i), starts_[i].address + offset, inside);
      }
    }
  }

  JAX_DEVOPS_DEVICE void Finish(Tile& tile, int) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) copies_[i].Finish(Place(tile, i));
  }

 private:
  static constexpr int kOuterStep = kThreads * kRun / kDepth, kCopies = kOuter / kOuterStep;
  static_assert(kOuter % kOuterStep == 0);
  // Stays negative when a position, or itself, is added.
  static constexpr Index kFarOutside = -(Index{1} << (8 * sizeof(Index) - 2));

  JAX_DEVOPS_DEVICE static bool Below(int32_t i, int32_t end) {
    return uint32_t(i) < uint32_t(end);
  }
  JAX_DEVOPS_DEVICE static bool Below(int64_t i, int64_t end) {
    return uint64_t(i) < uint64_t(end);
  }

  // Keeps AMD's compiler from putting off the rows' arithmetic until it has loaded the terms'
  // steps. With four digits of 64 bits, the scalar registers do not hold both.
  template <class Value>
  JAX_DEVOPS_DEVICE static Value Early(Value value) {
#if defined(__AMDGCN__)
    if constexpr (sizeof(Index) == 8 && kAxes == 3) asm volatile("" : "+v"(value));
#endif
    return value;
  }

  // Which of an index's digits moves along `axis`.
  JAX_DEVOPS_DEVICE static Index Along(int axis, const Digits<Index, kAxes + 1>& digits,
                                       bool taps) {
    return taps ? digits[axis] : digits[axis + 1];
  }

  JAX_DEVOPS_DEVICE T* Place(Tile& tile, int copy) const {
    const int step = major_ == Major::kDepth ? Tile::Pitch(Major::kDepth) : 1;
    return tile.data() + place_ + copy * kOuterStep * step;
  }

  const Gather<Index, kAxes>& gather_;
  const Major major_;
  int k_, place_, outers_;
  Index term_;
  struct {
    const T* address;
    Index position[kAxes];
  } starts_[kSide == Side::kA ? kCopies : 1];
  typename tile::Choose<kRun == 1, ElementCopy<T>, tile::PackCopy>::Type copies_[kCopies];
};

}  // namespace jax_devops::gpu::product
