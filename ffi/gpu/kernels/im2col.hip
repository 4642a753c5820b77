// im2col and col2im. Both gather, so each element of the result is written once and by one thread.
#include "gpu/kernels/im2col.h"

#include "gpu/device/pack.h"

namespace jax_devops::gpu {

// Index is unsigned and holds any place in a padded plane, so that one comparison finds the padding
// on both sides. Going through the taps in one thread lets the cache serve all but the first.
template <class W, int N, class Index, bool kApart>
JAX_DEVOPS_DEVICE void Im2col(const Im2colParams& p) {
  int64_t plane = BlockIndex(p.grid) * kColumnsThreads + ThreadIndex();
  if (plane >= p.threads) return;
  const ops::WindowAxis h = p.window.h, w = p.window.w;
  const int64_t position = p.packs.Peel(plane) * (kApart ? 1 : N),
                first_tap = p.tap_runs.Peel(plane) * p.taps;
  const int64_t kernel_size = h.kernel * w.kernel, positions = h.output * w.output;

  Index ys[N], xs[N], places[N], distances[N];
  int64_t output_row = position;
  Index column = p.output_width.Peel(output_row), row = output_row;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    ys[i] = row * Index(h.stride) - Index(h.pad);
    xs[i] = column * Index(w.stride) - Index(w.pad);
    places[i] = ys[i] * Index(w.input) + xs[i];
    if constexpr (kApart) {
      // Past the last position, moving it again is cheaper than a branch.
      distances[i] = i * Index(p.packs.value);
      if (position + distances[i] >= positions) {
        ys[i] = ys[0], xs[i] = xs[0], places[i] = places[0], distances[i] = 0;
      }
      row += Index(p.rows_apart), column += Index(p.columns_apart);
    } else {
      ++column;
    }
    if (column >= Index(w.output)) column -= Index(w.output), ++row;
  }

  const W* image = static_cast<const W*>(p.x) + plane * h.input * w.input;
  W* out = static_cast<W*>(p.columns) + (plane * kernel_size + first_tap) * positions + position;
  int64_t tap_row = first_tap;
  Index dx = p.kernel_width.Peel(tap_row) * w.dilation, dy = tap_row * h.dilation;
#pragma nounroll
  for (int left = Min(p.taps, kernel_size - first_tap); left > 0; --left, out += positions) {
    const Index shift = dy * Index(w.input) + dx;
    Pack<W, N> pack{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (ys[i] + dy < Index(h.input) && xs[i] + dx < Index(w.input))
        pack[i] = image[places[i] + shift];
    }
    if constexpr (kApart) {
#pragma unroll
      for (int i = 0; i < N; ++i) out[distances[i]] = pack[i];
    } else {
      StorePack(out, pack);
    }
    dx += Index(w.dilation);
    if (dx == Index(w.kernel * w.dilation)) dx = 0, dy += Index(h.dilation);
  }
}

#define JAX_DEVOPS_IM2COL(name, bytes, N, Index, apart)                    \
  JAX_DEVOPS_KERNEL(kColumnsThreads) im2col_##name(const Im2colParams p) { \
    Im2col<Word<bytes>, N, Index, apart>(p);                               \
  }
#define JAX_DEVOPS_PACKED(bytes, N) JAX_DEVOPS_IM2COL(bytes##x##N, bytes, N, u32, false)
#define JAX_DEVOPS_APART(bytes) JAX_DEVOPS_IM2COL(bytes##_apart, bytes, kApartPositions, u32, true)
#define JAX_DEVOPS_GENERAL(bytes) JAX_DEVOPS_IM2COL(bytes, bytes, 1, u64, false)
JAX_DEVOPS_FOR_EACH_SIZE(JAX_DEVOPS_GENERAL)
JAX_DEVOPS_PACKED(1, 16)
JAX_DEVOPS_PACKED(1, 4)
JAX_DEVOPS_PACKED(2, 8)
JAX_DEVOPS_PACKED(2, 4)
JAX_DEVOPS_PACKED(4, 4)
JAX_DEVOPS_PACKED(8, 2)
JAX_DEVOPS_APART(2)
JAX_DEVOPS_APART(4)

struct TapAndOutput {
  int64_t tap, output;
};

// The first solution of output * stride + tap * dilation = pixel + pad, or a negative output.
JAX_DEVOPS_DEVICE TapAndOutput FirstTap(const Col2imParams::Axis& axis, int64_t pixel) {
  int64_t place = pixel + axis.pad;
  if (axis.stride == 1) return {0, place};
  if (axis.by_common.Peel(place) != 0) return {0, -1};
  const int64_t tap =
      axis.by_tap_step.Remainder(axis.by_tap_step.Remainder(place) * axis.first_tap_factor);
  place -= tap * axis.output_step;
  return {tap, place < 0 ? -1 : axis.by_tap_step.Quotient(place)};
}

template <class Visit>
JAX_DEVOPS_DEVICE void ForEachTap(const Col2imParams::Axis& axis, TapAndOutput m, Visit visit) {
#pragma nounroll
  for (; m.tap < axis.kernel && m.output >= 0;
       m.tap += axis.tap_step, m.output -= axis.output_step) {
    if (m.output < axis.output) visit(m);
  }
}

template <class T>
JAX_DEVOPS_DEVICE void Col2im(const Col2imParams& p) {
  int64_t group = BlockIndex(p.grid) * kColumnsThreads + ThreadIndex();
  if (group >= p.threads) return;
  const int64_t x = p.width.Peel(group), y = p.height.Peel(group), plane = group * kCol2imPlanes;
  const int planes = Min<int64_t>(p.planes - plane, kCol2imPlanes);
  const int64_t positions = p.h.output * p.w.output,
                plane_size = p.h.kernel * p.w.kernel * positions;
  const T* columns = static_cast<const T*>(p.columns) + plane * plane_size;

  Compute<T> sums[kCol2imPlanes] = {};
  const TapAndOutput leftmost = FirstTap(p.w, x);
  ForEachTap(p.h, FirstTap(p.h, y), [&](TapAndOutput down) {
    ForEachTap(p.w, leftmost, [&](TapAndOutput across) {
      const T* from = columns + (down.tap * p.w.kernel + across.tap) * positions +
                      down.output * p.w.output + across.output;
      // Past the last plane, reading it again is cheaper than a branch.
#pragma unroll
      for (int i = 0; i < kCol2imPlanes; ++i) {
        sums[i] += *from;
        from += i + 1 < planes ? plane_size : 0;
      }
    });
  });
  T* out = static_cast<T*>(p.x) + (plane * p.h.input + y) * p.w.input + x;
#pragma unroll
  for (int i = 0; i < kCol2imPlanes; ++i) {
    if (i < planes) out[i * p.h.input * p.w.input] = T(sums[i]);
  }
}

#define JAX_DEVOPS_COL2IM(T) \
  JAX_DEVOPS_KERNEL(kColumnsThreads) col2im_##T(const Col2imParams p) { Col2im<T>(p); }
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_COL2IM)

}  // namespace jax_devops::gpu
