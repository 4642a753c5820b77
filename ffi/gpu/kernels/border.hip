// border_sample, border_align and their gradients, which add atomically into zeroed features.
#include "gpu/kernels/border.h"

#include "gpu/device/pack.h"
#include "ops/border.h"

namespace jax_devops::gpu {

using Shape = ops::BorderShape;

// The four pixels around a point.
template <class C>
struct Corners {
  bool inside;
  int64_t pixels[4];
  C weights[4];

  JAX_DEVOPS_DEVICE Corners(const BorderParams& p, const C* box, int side, int64_t step) {
    const auto [x, y] = ops::LocatePoint(box, side, step, p.pool_size, p.height, p.width);
    inside = x.inside && y.inside;
    for (int c = 0; c < 4; ++c) {
      pixels[c] = (c / 2 ? y.high : y.low) * p.width + (c % 2 ? x.high : x.low);
      weights[c] = (c / 2 ? y.weight : 1 - y.weight) * (c % 2 ? x.weight : 1 - x.weight);
    }
  }

  template <int N, class T>
  JAX_DEVOPS_DEVICE Pack<C, N> Sample(const T* image, int64_t pixel_stride) const {
    Pack<C, N> sums{};
    if (!inside) return sums;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const Pack<T, N> values = LoadPack<N>(image + pixels[c] * pixel_stride);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += weights[c] * C(values[i]);
    }
    return sums;
  }

  JAX_DEVOPS_DEVICE void Scatter(C* image, int64_t pixel_stride, C value) const {
    if (!inside) return;
#pragma unroll
    for (int c = 0; c < 4; ++c) AtomicAdd(image + pixels[c] * pixel_stride, weights[c] * value);
  }
};

// Samples are [R, points, 4, C / 4] and features [H, W, C].
template <class T, int N, bool kGradient>
JAX_DEVOPS_DEVICE void BorderSample(const BorderParams& p) {
  using C = Compute<T>;
  int64_t rest = BlockIndex(p.grid) * kBorderThreads + ThreadIndex();
  if (rest >= p.threads) return;
  const int64_t quarter = p.side_width.value * N, within_side = p.side_width.Peel(rest) * N;
  const int side = rest & 3;
  rest >>= 2;
  const int64_t step = p.points.Peel(rest), box = p.box_count.Peel(rest);
  const auto at = p.batch.At(rest);
  const int64_t channel = side * quarter + within_side, pixel = at[Shape::kFeatures] + channel;
  T* sample = static_cast<T*>(p.samples) + at[Shape::kOut] +
              (box * p.points.value + step) * 4 * quarter + channel;
  const Corners<C> corners(p, static_cast<const C*>(p.boxes) + at[Shape::kBoxes] + 4 * box, side,
                           step);
  if constexpr (kGradient) {
    corners.Scatter(static_cast<C*>(p.features) + pixel, 4 * quarter, *sample);
  } else {
    const auto sums =
        corners.template Sample<N>(static_cast<const T*>(p.features) + pixel, 4 * quarter);
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = T(sums[i]);
    StorePack(sample, pack);
  }
}

// Samples are [C / 4, R, 4] and features [4, C / 4, H, W].
template <class T, bool kGradient>
JAX_DEVOPS_DEVICE void BorderAlign(const BorderParams& p) {
  using C = Compute<T>;
  int64_t rest = BlockIndex(p.grid) * kBorderThreads + ThreadIndex();
  if (rest >= p.threads) return;
  const int side = rest & 3;
  rest >>= 2;
  const int64_t box = p.box_count.Peel(rest), channel = p.side_width.Peel(rest);
  const auto at = p.batch.At(rest);
  const int64_t plane =
      at[Shape::kFeatures] + (side * p.side_width.value + channel) * p.height * p.width;
  const int64_t place = at[Shape::kOut] + (channel * p.box_count.value + box) * 4 + side;
  const C* corners = static_cast<const C*>(p.boxes) + at[Shape::kBoxes] + 4 * box;
  T* sample = static_cast<T*>(p.samples) + place;
  if constexpr (kGradient) {
    const int step = p.argmax[place];
    if (step < 0 || step > p.pool_size) return;
    Corners<C>(p, corners, side, step).Scatter(static_cast<C*>(p.features) + plane, 1, *sample);
  } else {
    C best = 0;
    int best_step = 0;
#pragma nounroll
    for (int step = 0; step <= p.pool_size; ++step) {
      const C value = Corners<C>(p, corners, side, step)
                          .template Sample<1>(static_cast<const T*>(p.features) + plane, 1)[0];
      // A NaN beats any number, and nothing beats a NaN.
      if (step == 0 || (best == best && !(value <= best))) best = value, best_step = step;
    }
    *sample = T(best);
    p.argmax[place] = best_step;
  }
}

#define JAX_DEVOPS_BORDER(name, ...) \
  JAX_DEVOPS_KERNEL(kBorderThreads) name(const BorderParams p) { __VA_ARGS__(p); }
#define JAX_DEVOPS_KERNELS(T)                                                      \
  JAX_DEVOPS_BORDER(border_sample_##T, BorderSample<T, 1, false>)                  \
  JAX_DEVOPS_BORDER(border_sample_packs_##T, BorderSample<T, kPackSize<T>, false>) \
  JAX_DEVOPS_BORDER(border_sample_grad_##T, BorderSample<T, 1, true>)              \
  JAX_DEVOPS_BORDER(border_align_##T, BorderAlign<T, false>)                       \
  JAX_DEVOPS_BORDER(border_align_grad_##T, BorderAlign<T, true>)
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_KERNELS)

}  // namespace jax_devops::gpu
