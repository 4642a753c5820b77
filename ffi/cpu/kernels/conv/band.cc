#include "cpu/kernels/conv/band.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {

BandAxis::BandAxis(const ops::WindowAxis& axis, Span outputs, bool unit_advance)
    : input(axis.input), origin(outputs.first * axis.stride - axis.pad), shift(axis.dilation) {
  const int64_t common = Gcd(axis.stride, axis.dilation);
  step = axis.stride;
  advance = 1;
  hop = axis.dilation / common;
  phases = hop > outputs.count ? axis.kernel : Min(axis.kernel, axis.stride / common);
  length = outputs.count + (axis.kernel - 1) / phases * hop;

  const int64_t range = (outputs.count - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
  if (unit_advance || range > phases * length) return;
  step = phases = 1;
  advance = axis.stride;
  hop = axis.dilation;
  length = range;
}

Span BandAxis::Inside(int64_t phase) const {
  const int64_t start = origin + phase * shift;
  const int64_t first = start < 0 ? CeilDiv(-start, step) : 0;
  const int64_t end = start < input ? Min(length, CeilDiv(input - start, step)) : 0;
  return {first, Max(end - first, 0)};
}

template <class F>
Band<F>::Band(const Images& x, const ops::Window& window, const Box& box, int64_t channels,
              BandLayout layout)
    : x_(x),
      box_(box),
      kernel_rows_(window.h.kernel),
      kernel_columns_(window.w.kernel),
      interleaved_(layout == BandLayout::kInterleaved),
      h_(window.h, box.rows, layout == BandLayout::kFlat),
      w_(window.w, box.columns, layout == BandLayout::kFlat),
      column_(interleaved_ ? channels : 1),
      row_(w_.length * column_),
      phase_(h_.length * row_),
      image_(h_.phases * w_.phases * phase_),
      channel_(interleaved_ ? 1 : Staggered<F>(box.images.count * image_)),
      size_(interleaved_ ? box.images.count * image_ : channels * channel_),
      memory_(size_ + kSlack) {
  // Load never writes the padding.
  if (h_.HasPadding() || w_.HasPadding()) __builtin_memset(memory_.data(), 0, size_ * sizeof(F));
}

template <class F>
void Band<F>::Load(Span channels) const {
  for (int64_t image = 0; image < box_.images.count; ++image) {
    for (int64_t i = 0; i < h_.phases; ++i) {
      for (int64_t j = 0; j < w_.phases; ++j) LoadPhase(image, channels, i, j);
    }
  }
}

template <class F>
void Band<F>::LoadPhase(int64_t image, Span channels, int64_t row_phase,
                        int64_t column_phase) const {
  const Span rows = h_.Inside(row_phase), columns = w_.Inside(column_phase);
  if (rows.count == 0 || columns.count == 0) return;
  const Address from =
      x_.start + x_.Offset(box_.images.first + image, channels.first,
                           h_.origin + row_phase * h_.shift + rows.first * h_.step,
                           w_.origin + column_phase * w_.shift + columns.first * w_.step);
  const int64_t down = h_.step * x_.row, across = w_.step * x_.column;
  F* to = memory_.data() + image * image_ + (row_phase * w_.phases + column_phase) * phase_ +
          rows.first * row_ + columns.first * column_;

  if (interleaved_ && x_.channel == 1 && channels.count == column_ && across == column_) {
    Gather({from, down, 1}, rows.count, columns.count * column_, to, row_);
  } else if (interleaved_) {
    for (int64_t i = 0; i < rows.count; ++i) {
      Gather({from + i * down, across, x_.channel}, columns.count, channels.count, to + i * row_,
             column_);
    }
  } else if (x_.channel == 1) {
    for (int64_t i = 0; i < rows.count; ++i) {
      Gather({from + i * down, 1, across}, channels.count, columns.count, to + i * row_, channel_);
    }
  } else {
    for (int64_t c = 0; c < channels.count; ++c) {
      Gather({from + c * x_.channel, down, across}, rows.count, columns.count, to + c * channel_,
             row_);
    }
  }
}

template <class F>
void Band<F>::ListPixels(int64_t* offsets) const {
  for (int64_t n = 0; n < box_.images.count; ++n) {
    for (int64_t i = 0; i < box_.rows.count; ++i) {
      for (int64_t j = 0; j < box_.columns.count; ++j) *offsets++ = Pixel(n, i, j);
    }
  }
}

template <class F>
void Band<F>::ListTaps(int64_t channels, bool channels_first, int64_t* offsets) const {
  const int64_t next_channel = channels_first ? kernel_rows_ * kernel_columns_ : 1;
  for (int64_t i = 0; i < kernel_rows_; ++i) {
    for (int64_t j = 0; j < kernel_columns_; ++j, offsets += channels_first ? 1 : channels) {
      const int64_t tap = Tap(i, j);
      for (int64_t c = 0; c < channels; ++c) offsets[c * next_channel] = tap + c * channel_;
    }
  }
}

template class Band<float>;
template class Band<double>;

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
