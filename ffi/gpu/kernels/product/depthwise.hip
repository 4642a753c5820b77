#include "gpu/kernels/product/depthwise.h"

#include "gpu/kernels/product/epilogue.h"

namespace jax_devops::gpu::product {

JAX_DEVOPS_DEVICE bool Inside(int64_t position, const ConvAxis& axis) {
  return static_cast<uint64_t>(position) < static_cast<uint64_t>(axis.input);
}

// Padding loads a safe address and drops the value, which keeps a thread's loads free of branches
// and so in flight together.
template <int N, class T>
JAX_DEVOPS_DEVICE Pack<T, N> LoadOrZero(const T* from, bool inside) {
  using Raw = typename Bits<sizeof(T) * N>::Type;
  const Raw raw = tile::As<Raw>(LoadPack<N>(from));
  return tile::As<Pack<T, N>>(inside ? raw : Raw(0));
}

template <class T, int N, int kRows>
JAX_DEVOPS_DEVICE void SumFrame(const DepthwiseParams& p, const T* x, const T* w, int64_t top,
                                int64_t left, Pack<Compute<T>, N> (&sums)[kRows]) {
#pragma nounroll
  for (int64_t channel = 0; channel < (N > 1 ? 1 : p.channels); ++channel) {
#pragma nounroll
    for (int64_t i = 0; i < p.down.taps; ++i) {
      const T* lines[kRows];
      bool inside[kRows];
      int64_t y = top + i * p.down.dilation, offset = y * p.x_strides.y;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        inside[r] = Inside(y, p.down);
        lines[r] = x + (inside[r] ? offset : 0);
        y += p.down.stride;
        offset += p.down.stride * p.x_strides.y;
      }
#pragma nounroll
      for (int64_t j = 0; j < p.across.taps; ++j) {
        const int64_t position = left + j * p.across.dilation;
        if (!Inside(position, p.across)) continue;
        const Pack<T, N> weights = LoadPack<N>(w + i * p.w_strides.y + j * p.w_strides.x);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const Pack<T, N> values = LoadOrZero<N>(lines[r] + position * p.x_strides.x, inside[r]);
#pragma unroll
          for (int c = 0; c < N; ++c) {
            sums[r][c] = Fma<Compute<T>>(values[c], weights[c], sums[r][c]);
          }
        }
      }
    }
    x += p.x_strides.channel;
    w += p.w_strides.channel;
  }
}

// With N > 1, a thread takes N neighbouring groups of one channel and one filter each.
template <class T, int N>
JAX_DEVOPS_DEVICE void Depthwise(const DepthwiseParams& p) {
  constexpr int kRows = DepthwiseRows(N > 1);
  int64_t block = BlockIndex(p.grid);
  const int64_t index = p.image_blocks.Peel(block) * kThreads + ThreadIndex();
  if (index >= p.image_threads) return;
  const int64_t frame = p.frames.Peel(block);
  const auto image = p.batch.At(block);
  const Digits<int64_t> digits = Split(index, p.radix);
  const bool last = N > 1 || p.channels_last;
  const int64_t first_row = (last ? digits.first : digits.middle) * kRows;
  const int64_t column = last ? digits.middle : digits.last;
  const int64_t plane = (last ? digits.last : digits.first) * N;
  const int64_t group = N > 1 ? plane : p.filters.Quotient(plane);
  const int64_t filter = N > 1 ? 0 : plane - group * p.filters.value;

  const T* x = static_cast<const T*>(p.x) + image[Product::kA] + group * p.x_strides.group;
  const T* w = static_cast<const T*>(p.w) + image[Product::kB] + group * p.w_strides.group +
               filter * p.w_strides.outer;
  const int64_t top = p.down.start + first_row * p.down.stride;
  const int64_t left = p.across.start + column * p.across.stride;
  Pack<Compute<T>, N> sums[kRows] = {};
#pragma nounroll
  for (int64_t tap = 0; tap < p.deep.taps; ++tap) {
    const int64_t z = p.deep.start + frame * p.deep.stride + tap * p.deep.dilation;
    if (!Inside(z, p.deep)) continue;
    SumFrame(p, x + z * p.x_strides.z, w + tap * p.w_strides.z, top, left, sums);
  }

  Pack<T, N> bias = {};
  if (p.bias) bias = LoadPack<N>(static_cast<const T*>(p.bias) + image[Product::kC] + plane);
  const auto offset = [&](const Strides& s) {
    return group * s.group + filter * s.channel + frame * s.z + first_row * s.y + column * s.x;
  };
  T* y = static_cast<T*>(p.y) + image[Product::kOut] + offset(p.y_strides);
  int64_t addend = image[Product::kResidual] + offset(p.residual_strides);
  const int rows = Min<int64_t>(p.down.output - first_row, kRows);
#pragma nounroll
  for (int row = 0; row < rows; ++row, y += p.y_strides.y, addend += p.residual_strides.y) {
    AddScaled(sums[0], Compute<T>(1), bias);
    if (p.residual) {
      AddScaled(sums[0], Compute<T>(1), static_cast<const T*>(p.residual) + addend,
                p.residual_strides.group);
    }
    ActivateAndStore(y, sums[0], p.activation);
#pragma unroll
    for (int r = 1; r < kRows; ++r) sums[r - 1] = sums[r];
  }
}

template <int kAxes, class T>
JAX_DEVOPS_DEVICE void SumPatch(const DepthwiseGradParams& p, const T* x, const T* dy,
                                int64_t tap_z, int64_t tap_y, int64_t tap_x, int64_t pixel,
                                int64_t end, Compute<T> (&sums)[kPatch * kPatch]) {
  const Radix<int64_t, kAxes + 1>& radix = p.pixel_radix;
#pragma nounroll
  for (; pixel < end; pixel += kThreads >> p.lane_bits) {
    const auto digits = Split(pixel, radix);
    const int64_t image = digits[0], row = digits.middle, column = digits.last;
    const int64_t frame = kAxes == 3 ? digits.first : 0;
    const int64_t z =
        kAxes == 3 ? p.deep.start + frame * p.deep.stride + tap_z * p.deep.dilation : 0;
    if (kAxes == 3 && !Inside(z, p.deep)) continue;
    const Compute<T> gradient = dy[image * p.dy_strides.outer + frame * p.dy_strides.z +
                                   row * p.dy_strides.y + column * p.dy_strides.x];
    const int64_t top = p.down.start + row * p.down.stride + tap_y * p.down.dilation;
    const int64_t left = p.across.start + column * p.across.stride + tap_x * p.across.dilation;
    const int64_t corner =
        image * p.x_strides.outer + z * p.x_strides.z + top * p.x_strides.y + left * p.x_strides.x;
#pragma unroll
    for (int tap = 0; tap < kPatch * kPatch; ++tap) {
      const int64_t down = tap / kPatch * p.down.dilation,
                    across = tap % kPatch * p.across.dilation;
      const bool inside = Inside(top + down, p.down) && Inside(left + across, p.across);
      const int64_t offset = corner + down * p.x_strides.y + across * p.x_strides.x;
      const Compute<T> value = x[inside ? offset : 0];
      sums[tap] = Fma<Compute<T>>(inside ? value : 0, gradient, sums[tap]);
    }
  }
}

template <class T, int kAxes>
JAX_DEVOPS_DEVICE void DepthwiseGrad(const DepthwiseGradParams& p) {
  using P = DepthwiseGradParams;
  // The extra element spreads the taps over the banks.
  __shared__ Compute<T> shared[kPatch * kPatch][kThreads + 1];
  const auto place = p.blocks.At(BlockIndex(p.grid));
  const auto example = p.batch.At(p.splits.Quotient(place[P::kSlice]));
  const int lanes = 1 << p.lane_bits, lane = ThreadIndex() & (lanes - 1);
  const int rank = ThreadIndex() >> p.lane_bits;
  const bool active = place[P::kPlane] + lane < p.planes;
  const auto [group, channel, filter] = Split(place[P::kPlane] + lane, p.plane_radix);

  Compute<T> sums[kPatch * kPatch] = {};
  const int64_t first = p.splits.Remainder(place[P::kSlice]) * p.split_pixels;
  SumPatch<kAxes>(p,
                  static_cast<const T*>(p.x) + example[P::kX] + group * p.x_strides.group +
                      channel * p.x_strides.channel,
                  static_cast<const T*>(p.dy) + example[P::kDy] + group * p.dy_strides.group +
                      filter * p.dy_strides.channel,
                  place[P::kTapZ], place[P::kTapY], place[P::kTapX], first + rank,
                  active ? Min(first + p.split_pixels, p.pixels) : 0, sums);
#pragma unroll
  for (int tap = 0; tap < kPatch * kPatch; ++tap) shared[tap][ThreadIndex()] = sums[tap];
  Barrier();

  if (!active) return;
#pragma nounroll
  for (unsigned tap = rank; tap < kPatch * kPatch; tap += kThreads >> p.lane_bits) {
    const int64_t i = place[P::kTapY] + tap / kPatch, j = place[P::kTapX] + tap % kPatch;
    if (i >= p.down.taps || j >= p.across.taps) continue;
    Compute<T> sum = 0;
#pragma unroll 4
    for (int thread = lane; thread < kThreads; thread += lanes) sum += shared[tap][thread];
    const int64_t offset = group * p.dw_strides.group + channel * p.dw_strides.channel +
                           filter * p.dw_strides.outer + place[P::kTapZ] * p.dw_strides.z +
                           i * p.dw_strides.y + j * p.dw_strides.x;
    if (p.partials) {
      static_cast<Compute<T>*>(p.partials)[place[P::kSlice] * p.weights + offset] = sum;
    } else {
      static_cast<T*>(p.dw)[example[P::kDw] + offset] = T(sum);
    }
  }
}

// Told nothing about blocks per compute unit, ptxas spills float64 to fit one more.
#define JAX_DEVOPS_KERNELS(T)                                                     \
  JAX_DEVOPS_KERNEL_FITTING(kThreads, sizeof(T) == 8 ? 2 : 1)                     \
  depthwise_##T(const DepthwiseParams p) { Depthwise<T, 1>(p); }                  \
  JAX_DEVOPS_KERNEL(kThreads) depthwise_grad_##T(const DepthwiseGradParams p) {   \
    DepthwiseGrad<T, 2>(p);                                                       \
  }                                                                               \
  JAX_DEVOPS_KERNEL(kThreads) depthwise_grad3d_##T(const DepthwiseGradParams p) { \
    DepthwiseGrad<T, 3>(p);                                                       \
  }
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_KERNELS)

#define JAX_DEVOPS_PACKED_KERNEL(T)                                           \
  JAX_DEVOPS_KERNEL(kThreads) depthwise_packed_##T(const DepthwiseParams p) { \
    Depthwise<T, kPackSize<T>>(p);                                            \
  }
JAX_DEVOPS_PACKED_KERNEL(f16)
JAX_DEVOPS_PACKED_KERNEL(bf16)
JAX_DEVOPS_PACKED_KERNEL(f32)

}  // namespace jax_devops::gpu::product
