#pragma once

#include "gpu/kernels/product/main_loop.h"

namespace jax_devops::gpu::product {

// How a loader moves elements that have the same type in memory and in the tile.
template <class T, bool kAsyncCopies>
struct AsStored {
  using Stored = T;
  static constexpr bool kAsync = kAsyncCopies;
  using Copy = typename tile::Choose<kAsync, tile::PackCopy, tile::RegisterCopy>::Type;

  JAX_DEVOPS_DEVICE void Finish(const Copy& copy, T* to) const { copy.Finish(to); }
  JAX_DEVOPS_DEVICE void Store(T* to, Pack<T> pack) const { StorePack(to, pack); }
  JAX_DEVOPS_DEVICE T Convert(T x) const { return x; }
};

// The same for 16-bit floats in a tile of float32. They widen on their way through registers, once
// for the whole block.
struct Widening {
  using Stored = uint16_t;
  static constexpr bool kAsync = false;
  using Copy = tile::RegisterCopy;
  Dtype dtype;

  JAX_DEVOPS_DEVICE void Finish(const Copy& copy, float* to) const {
    Pack<Stored> pack;
    copy.Finish(&pack);
    Store(to, pack);
  }
  JAX_DEVOPS_DEVICE void Store(float* to, Pack<Stored> pack) const {
    StorePack(to, dtype == Dtype::kF16 ? Widen<f16>(pack) : Widen<bf16>(pack));
  }
  JAX_DEVOPS_DEVICE float Convert(Stored x) const {
    return (dtype == Dtype::kF16 ? Widen<f16, 1>({x}) : Widen<bf16, 1>({x}))[0];
  }

  template <class Half, int N>
  JAX_DEVOPS_DEVICE static Pack<float, N> Widen(Pack<Stored, N> pack) {
    Pack<float, N> wide;
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = __builtin_bit_cast(Half, pack[i]);
    return wide;
  }
};

// Streams a strided matrix's tiles. A tile lies in shared memory as it does in global memory, where
// it is lines of 16-byte packs. A thread copies the same pack of every few lines.
template <class T, int kOuter, int kDepth, class Format>
class StridedLoader {
 public:
  static constexpr bool kAsync = Format::kAsync;
  using Tile = OperandTile<T, kOuter, kDepth>;
  using Stored = typename Format::Stored;

  // The tiles start at row or column `outer` of `size`, and at `term`.
  JAX_DEVOPS_DEVICE StridedLoader(Format format, const Stored* matrix, int64_t stride, Major major,
                                  bool aligned, int64_t outer, int64_t size, int64_t term)
      : format_(format),
        major_(major),
        aligned_(aligned),
        outers_(Min<int64_t>(size - outer, kOuter)) {
    const int shift = by_depth() ? __builtin_ctz(kDepth / kPack) : __builtin_ctz(kOuter / kPack);
    line_ = ThreadIndex() >> shift;
    start_ = (ThreadIndex() - (line_ << shift)) * kPack;
    from_ = matrix + ((by_depth() ? outer : term) + line_) * stride +
            ((by_depth() ? term : outer) + start_);
    copy_stride_ = LineStep() * stride;
    tile_stride_ = by_depth() ? kDepth : kDepth * stride;
  }

  JAX_DEVOPS_DEVICE Major major() const { return major_; }

  JAX_DEVOPS_DEVICE void Start(Tile& tile, int terms) {
    if (!InTile() || (!aligned_ && kAsync)) return;
    const int lines = aligned_ ? Lines(terms) : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      copies_[i].Start(Place(tile, i), from_ + i * copy_stride_, i * LineStep() < lines);
    }
  }

  JAX_DEVOPS_DEVICE void Finish(Tile& tile, int terms) {
    if (!InTile()) return;
    if (aligned_) [[likely]] {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) format_.Finish(copies_[i], Place(tile, i));
    } else {
      CopyByElement(tile, terms);
    }
    from_ += tile_stride_;
  }

 private:
  static constexpr int kPack = kPackSize<Stored>, kPacks = kOuter * kDepth / kPack;
  static constexpr int kCopies = CeilDiv(kPacks, kThreads);

  JAX_DEVOPS_DEVICE bool by_depth() const { return major_ == Major::kDepth; }
  JAX_DEVOPS_DEVICE static bool InTile() { return kPacks >= kThreads || ThreadIndex() < kPacks; }
  JAX_DEVOPS_DEVICE int LineStep() const {
    return by_depth() ? kThreads * kPack / kDepth : kThreads * kPack / kOuter;
  }
  JAX_DEVOPS_DEVICE T* Place(Tile& tile, int copy) const {
    return tile.data() + (line_ * Tile::Pitch(major_) + start_) +
           copy * LineStep() * Tile::Pitch(major_);
  }
  // How far the matrix reaches from this thread's first element, along a line and across lines.
  JAX_DEVOPS_DEVICE int Elements(int terms) const {
    return (by_depth() ? terms : outers_) - start_;
  }
  JAX_DEVOPS_DEVICE int Lines(int terms) const {
    return Elements(terms) > 0 ? (by_depth() ? outers_ : terms) - line_ : 0;
  }

  JAX_DEVOPS_DEVICE void CopyByElement(Tile& tile, int terms) const {
    const int elements = Elements(terms), lines = Lines(terms);
#pragma nounroll
    for (int i = 0; i < kCopies; ++i) {
      Pack<Stored> pack = {};
      if (i * LineStep() < lines) {
        const Stored* from = from_ + i * copy_stride_;
        if (elements >= kPack) {
#pragma unroll
          for (int e = 0; e < kPack; ++e) pack[e] = from[e];
        } else {
          format_.Store(Place(tile, i), pack);
#pragma nounroll
          for (int e = 0; e < elements; ++e) Place(tile, i)[e] = format_.Convert(from[e]);
          continue;
        }
      }
      format_.Store(Place(tile, i), pack);
    }
  }

  const Format format_;
  const Major major_;
  const bool aligned_;
  const int outers_;
  int line_, start_;
  const Stored* from_;
  int64_t copy_stride_, tile_stride_;
  typename Format::Copy copies_[kCopies];
};

}  // namespace jax_devops::gpu::product
