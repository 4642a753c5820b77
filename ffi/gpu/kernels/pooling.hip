// The pools and their gradients. All gather, so each element of a result is written once.
#include "gpu/kernels/pooling.h"

#include "gpu/device/math.h"
#include "gpu/device/pack.h"

namespace jax_devops::gpu {

using Axis = PoolParams::Axis;

// Where a thread's elements lie.
template <class T, bool kPacked>
struct Bundle {
  static constexpr int kSize = kPacked ? kPackSize<T> : kPoolPlanes;
  int64_t plane, d, h, w, channel;
  int planes;

  JAX_DEVOPS_DEVICE Bundle(const PoolParams& p, int64_t index) {
    channel = p.packs.Peel(index) * (kPacked ? kSize : 1);
    w = p.w.targets.Peel(index), h = p.h.targets.Peel(index), d = p.d.targets.Peel(index);
    plane = index * (kPacked ? 1 : kSize);
    planes = Min<int64_t>(p.planes - plane, kSize);
  }

  template <class U>
  JAX_DEVOPS_DEVICE Pack<U, kSize> Load(const U* from, int64_t plane_size) const {
    if constexpr (kPacked) return LoadPack<kSize>(from);
    Pack<U, kSize> pack;
    // Past the last plane, reading it again is cheaper than a branch.
#pragma unroll
    for (int i = 0; i < kSize; from += ++i < planes ? plane_size : 0) pack[i] = *from;
    return pack;
  }

  template <class U>
  JAX_DEVOPS_DEVICE void Store(U* to, int64_t plane_size, Pack<U, kSize> pack) const {
    if constexpr (kPacked) return StorePack(to, pack);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < planes) to[i * plane_size] = pack[i];
    }
  }
};

// The steps through x or y, whose sizes are each axis's `kSide`.
template <int64_t Axis::* kSide>
struct Steps {
  int64_t w, h, d, plane;

  JAX_DEVOPS_DEVICE explicit Steps(const PoolParams& p)
      : w(p.channels), h(w * p.w.*kSide), d(h * p.h.*kSide), plane(d * p.d.*kSide) {}

  template <class B>
  JAX_DEVOPS_DEVICE int64_t At(const B& bundle, int64_t i, int64_t j, int64_t k) const {
    return bundle.plane * plane + i * d + j * h + k * w + bundle.channel;
  }
};

// The taps of one window that meet the image.
struct Taps {
  int64_t start;
  uint32_t begin, end;

  JAX_DEVOPS_DEVICE Taps(const Axis& axis, int64_t window)
      : start(window * int64_t(axis.stride.value) - axis.pad),
        begin(Clamp<int64_t>(-start, 0, axis.kernel)),
        end(Clamp<int64_t>(axis.input - start, begin, axis.kernel)) {}

  JAX_DEVOPS_DEVICE int size() const { return end - begin; }
};

template <class C>
struct Maximum {
  C value = -kInfinity;
  uint32_t tap = ~0u;  // Loses every tie, and is stored as -1.

  JAX_DEVOPS_DEVICE static bool Beats(C a, C b) { return !(a <= b) && b == b; }
  JAX_DEVOPS_DEVICE void Merge(Maximum other) {
    const bool wins = Beats(other.value, value) || (!Beats(value, other.value) && other.tap < tap);
    value = wins ? other.value : value, tap = wins ? other.tap : tap;
  }
  JAX_DEVOPS_DEVICE void Add(C term, uint32_t at) { Merge({term, at}); }
};

// Compensated, since a thread's part of a global pool may have any length.
template <class C>
struct Sum {
  C value = 0, excess = 0;

  JAX_DEVOPS_DEVICE void Merge(Sum other) { value += other.value; }
  JAX_DEVOPS_DEVICE void Add(C term, uint32_t) {
    term -= excess;
    const C sum = value + term;
    excess = Abs(sum) < kInfinity ? (sum - value) - term : 0;
    value = sum;
  }
};

// Leaves the merger of a window's parts with the thread of the first.
template <class Partial, int N>
JAX_DEVOPS_DEVICE void MergeParts(Partial (&totals)[N], int part, int parts, int first_bit) {
  Partial* shared = DynamicShared<Partial>() + ThreadIndex();
#pragma nounroll
  for (int half = parts / 2; half > 0; half /= 2) {
    if (part >= half && part < 2 * half) {
#pragma unroll
      for (int n = 0; n < N; ++n) shared[n * kPoolThreads] = totals[n];
    }
    Barrier();
    if (part < half) {
#pragma unroll
      for (int n = 0; n < N; ++n) totals[n].Merge(shared[n * kPoolThreads + (half << first_bit)]);
    }
  }
}

template <class T, bool kPacked, template <class> class Partial>
JAX_DEVOPS_DEVICE void Pool(const PoolParams& p) {
  using C = Compute<T>;
  constexpr bool kIsMax = kSame<Partial<C>, Maximum<C>>;
  constexpr int N = Bundle<T, kPacked>::kSize;
  const int bits = p.d.split_bits + p.h.split_bits + p.w.split_bits, parts = 1 << bits;
  const int thread = ThreadIndex(), part = thread >> p.first_split_bit & (parts - 1);
  const int slot = p.first_split_bit ? thread & ((1 << p.first_split_bit) - 1) : thread >> bits;
  const int64_t index = BlockIndex(p.grid) * (kPoolThreads >> bits) + slot;
  // Threads past the end repeat the last bundle, since all must reach the barriers.
  const Bundle<T, kPacked> bundle(p, Min(index, p.bundles - 1));
  const Taps d(p.d, bundle.d), h(p.h, bundle.h), w(p.w, bundle.w);
  const Steps<&Axis::input> x(p);
  const T* window = static_cast<const T*>(p.from) + x.At(bundle, d.start, h.start, w.start);

  const uint32_t step_d = 1 << p.d.split_bits, step_h = 1 << p.h.split_bits,
                 step_w = 1 << p.w.split_bits;
  const uint32_t row_part = part >> p.w.split_bits;
  Partial<C> totals[N];
#pragma nounroll
  for (uint32_t i = d.begin + (row_part >> p.h.split_bits); i < d.end; i += step_d) {
#pragma nounroll
    for (uint32_t j = h.begin + (row_part & (step_h - 1)); j < h.end; j += step_h) {
      const T* row = window + i * x.d + j * x.h;
#pragma nounroll
      for (uint32_t k = w.begin + (part & (step_w - 1)); k < w.end; k += step_w) {
        const Pack<T, N> terms = bundle.Load(row + k * x.w, x.plane);
#pragma unroll
        for (int n = 0; n < N; ++n) totals[n].Add(terms[n], (i * p.h.kernel + j) * p.w.kernel + k);
      }
    }
  }
  MergeParts(totals, part, parts, p.first_split_bit);
  if (part != 0 || index >= p.bundles) return;

  const Steps<&Axis::output> y(p);
  const int64_t at = y.At(bundle, bundle.d, bundle.h, bundle.w);
  const int count =
      p.count_padding ? p.d.kernel * p.h.kernel * p.w.kernel : d.size() * h.size() * w.size();
  const C scale = kIsMax ? 1 : 1 / C(count);
  Pack<T, N> values;
#pragma unroll
  for (int n = 0; n < N; ++n) values[n] = T(totals[n].value * scale);
  bundle.Store(static_cast<T*>(p.to) + at, y.plane, values);
  if constexpr (kIsMax) {
    Pack<int32_t, N> taps;
#pragma unroll
    for (int n = 0; n < N; ++n) taps[n] = totals[n].tap;
    if (p.argmax) bundle.Store(p.argmax + at, y.plane, taps);
  }
}

// The windows over one pixel.
struct Windows {
  int64_t last;
  int count;
  uint32_t tap;  // The pixel's, in the last.

  JAX_DEVOPS_DEVICE Windows(const Axis& axis, int64_t pixel) {
    const int64_t place = pixel + axis.pad, stride = axis.stride.value;
    last = Min(axis.stride.Quotient(place), axis.output - 1);
    count = last + 1 - axis.stride.Quotient(Max<int64_t>(place - axis.kernel + stride, 0));
    tap = place - last * stride;
    if (place - last * stride >= axis.kernel) count = 0;
  }

  // Calls visit(window, the pixel's tap).
  template <class Visit>
  JAX_DEVOPS_DEVICE void ForEach(const Axis& axis, Visit visit) const {
#pragma nounroll
    for (int i = 0; i < count; ++i) visit(last - i, tap + i * uint32_t(axis.stride.value));
  }
};

template <class T, bool kPacked, bool kIsMax>
JAX_DEVOPS_DEVICE void PoolGrad(const PoolParams& p) {
  using C = Compute<T>;
  constexpr int N = Bundle<T, kPacked>::kSize;
  const int64_t index = BlockIndex(p.grid) * kPoolThreads + ThreadIndex();
  if (index >= p.bundles) return;
  const Bundle<T, kPacked> bundle(p, index);
  const Windows d(p.d, bundle.d), h(p.h, bundle.h), w(p.w, bundle.w);
  const Steps<&Axis::output> y(p);

  C sums[N] = {}, weight = 1 / C(p.d.kernel * p.h.kernel * p.w.kernel);
  d.ForEach(p.d, [&](int64_t i, uint32_t tap_d) {
    h.ForEach(p.h, [&](int64_t j, uint32_t tap_h) {
      w.ForEach(p.w, [&](int64_t k, uint32_t tap_w) {
        const int64_t at = y.At(bundle, i, j, k);
        const Pack<T, N> dy = bundle.Load(static_cast<const T*>(p.from) + at, y.plane);
        if constexpr (kIsMax) {
          const Pack<int32_t, N> taps = bundle.Load(p.argmax + at, y.plane);
          const int32_t tap = (tap_d * p.h.kernel + tap_h) * p.w.kernel + tap_w;
#pragma unroll
          for (int n = 0; n < N; ++n) sums[n] += taps[n] == tap ? C(dy[n]) : 0;
        } else {
          if (!p.count_padding) {
            weight = 1 / C(Taps(p.d, i).size() * Taps(p.h, j).size() * Taps(p.w, k).size());
          }
#pragma unroll
          for (int n = 0; n < N; ++n) sums[n] = Fma(C(dy[n]), weight, sums[n]);
        }
      });
    });
  });

  const Steps<&Axis::input> x(p);
  Pack<T, N> dx;
#pragma unroll
  for (int n = 0; n < N; ++n) dx[n] = T(sums[n]);
  bundle.Store(static_cast<T*>(p.to) + x.At(bundle, bundle.d, bundle.h, bundle.w), x.plane, dx);
}

#define JAX_DEVOPS_POOL(name, Function, T, kind)                                                  \
  JAX_DEVOPS_KERNEL(kPoolThreads) name##_##T(const PoolParams p) { Function<T, false, kind>(p); } \
  JAX_DEVOPS_KERNEL(kPoolThreads) name##_packed_##T(const PoolParams p) {                         \
    Function<T, true, kind>(p);                                                                   \
  }
#define JAX_DEVOPS_POOLS(T)                         \
  JAX_DEVOPS_POOL(max_pool, Pool, T, Maximum)       \
  JAX_DEVOPS_POOL(avg_pool, Pool, T, Sum)           \
  JAX_DEVOPS_POOL(max_pool_grad, PoolGrad, T, true) \
  JAX_DEVOPS_POOL(avg_pool_grad, PoolGrad, T, false)
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_POOLS)

}  // namespace jax_devops::gpu
