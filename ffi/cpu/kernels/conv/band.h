// A copy of the input that one box of outputs reads, for a few channels at a time: widened, with
// its padding written out, and small enough to stay in cache. Kernels then need no bounds checks.
#pragma once

#include "cpu/kernels/conv/convolution.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {

// One axis of a band. It is either a plain range of the input, or is split by the stride into
// phases, in which neighbouring outputs read neighbouring elements. Taps that are too far apart to
// share elements get a phase each, so a band never outgrows the windows that it serves.
struct BandAxis {
  int64_t input;   // The size of the input's axis.
  int64_t origin;  // Element e of phase p is input origin + p * shift + e * step.
  int64_t shift, step;
  int64_t phases, length;
  int64_t hop;      // Tap t reads phase t % phases, from element t / phases * hop on.
  int64_t advance;  // Elements from one output to the next.

  BandAxis(const ops::WindowAxis& axis, Span outputs, bool unit_advance);
  // The elements of a phase that are not padding.
  Span Inside(int64_t phase) const;
  bool HasPadding() const {
    return origin < 0 || origin + (phases - 1) * shift + (length - 1) * step >= input;
  }
};

enum class BandLayout {
  kInterleaved,  // Channels last, and just as many as were asked for.
  kPlanar,       // Channels first.
  kFlat,         // Channels first, and always split into phases.
};

template <class F>
class Band {
 public:
  // A kernel may read this many elements past the last channel, for sums that it drops.
  static constexpr int64_t kSlack = 8 * kLanes<F>;

  Band(const Images& x, const ops::Window& window, const Box& box, int64_t channels,
       BandLayout layout);

  // Replaces the first channels of the band with these of x.
  void Load(Span channels) const;

  // Output (n, i, j) of the box finds a tap of a channel at Pixel + Tap + channel * channel_stride.
  const F* data() const { return memory_.data(); }
  int64_t Pixel(int64_t n, int64_t i, int64_t j) const {
    return n * image_ + i * h_.advance * row_ + j * w_.advance * column_;
  }
  int64_t Tap(int64_t i, int64_t j) const {
    return (i % h_.phases * w_.phases + j % w_.phases) * phase_ + i / h_.phases * h_.hop * row_ +
           j / w_.phases * w_.hop * column_;
  }
  int64_t channel_stride() const { return channel_; }
  int64_t size() const { return size_; }

  // The offsets of all pixels of the box.
  void ListPixels(int64_t* offsets) const;
  // The offsets of [channels, taps], or of [taps, channels].
  void ListTaps(int64_t channels, bool channels_first, int64_t* offsets) const;

 private:
  void LoadPhase(int64_t image, Span channels, int64_t row_phase, int64_t column_phase) const;

  const Images x_;
  const Box box_;
  const int64_t kernel_rows_, kernel_columns_;
  const bool interleaved_;
  const BandAxis h_, w_;
  const int64_t column_, row_, phase_, image_, channel_, size_;
  const Scratch<F> memory_;
};

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
