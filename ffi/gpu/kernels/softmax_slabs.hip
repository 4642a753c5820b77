// softmax and its gradient along lines too short for 16-byte accesses of their own. A block copies
// a run of whole slabs to shared memory, works on them there and copies them back.
#include "gpu/kernels/softmax.h"
#include "gpu/kernels/softmax_sums.h"

namespace jax_devops::gpu {

template <class Sum, class T>
JAX_DEVOPS_DEVICE void Slabs(const SlabParams& p) {
  using C = Compute<T>;
  constexpr int N = kPackSize<T>, kInputs = Sum::kInputs;
  constexpr int kItems = sizeof(T) == 8 ? 2 : 4;  // Elements that share one rescaling of the sum.
  constexpr int kTile = SlabTile(sizeof(T)), kPacks = kTile / N / kSlabThreads;
  // A spare pack after every eight spreads lines of 32 or 64 elements over the banks.
  const auto padded = [](u32 i) { return i + i / (8 * N) * N; };
  __shared__ __attribute__((aligned(16))) T tiles[kInputs][kTile / 8 * 9];

  const int64_t start = BlockIndex(p.grid) * p.tile;
  const int count = Min<int64_t>(p.tile, p.count - start), packed = count & -N;
  const int leftover = packed + ThreadIndex();
  const auto pack_at = [](int k) { return (k * kSlabThreads + ThreadIndex()) * N; };
#pragma unroll
  for (int input = 0; input < kInputs; ++input) {
    const T* from = static_cast<const T*>(p.arrays.inputs[input]) + start;
    Pack<T> packs[kPacks] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (pack_at(k) < packed) packs[k] = LoadPack<N>(from + pack_at(k));
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (pack_at(k) < packed) StorePack(tiles[input] + padded(pack_at(k)), packs[k]);
    }
    if (leftover < count) tiles[input][padded(leftover)] = from[leftover];
  }
  Barrier();

  const int lanes = 1 << p.lane_bits, lane = ThreadIndex() & (lanes - 1), inner = p.inner.value;
  const int lines = p.by_length.Quotient(count), stride = inner << p.lane_bits;
#pragma nounroll
  for (int done = 0; done < lines; done += kSlabThreads >> p.lane_bits) {
    u32 slab = done + (ThreadIndex() >> p.lane_bits);
    const int items = int(slab) < lines ? (p.length - lane + lanes - 1) >> p.lane_bits : 0;
    const int column = p.inner.Peel(slab), first = (slab * p.length + lane) * inner + column;
    const auto element = [&](int input, int k) -> T& {
      return tiles[input][padded(first + k * stride)];
    };
    Sum sum;
#pragma nounroll
    for (int k = 0; k < items; k += kItems) {
      // Past the end, reading the last element again is cheaper than a branch.
      sum.template Add<kItems>([&](int input, int i) {
        const C value = element(input, Min(k + i, items - 1));
        return k + i < items ? value : Sum::kAbsent;
      });
    }
    sum.Share([&](C value, auto combine, int) { return WaveReduce(value, combine, lanes); });
    const auto scale = sum.Scaler();
#pragma unroll kItems / 2
    for (int k = 0; k < items; ++k)
      element(0, k) = T(scale(element(0, k), element(kInputs - 1, k)));
  }
  Barrier();

  T* to = static_cast<T*>(p.arrays.out) + start;
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    // Not the loads' test again: the compiler would keep their lane masks, and spill on gfx90a.
    if (pack_at(k) + N > count) continue;
    StorePack(to + pack_at(k), LoadPack<N>(tiles[0] + padded(pack_at(k))));
  }
  if (leftover < count) to[leftover] = tiles[0][padded(leftover)];
}

#define JAX_DEVOPS_KERNELS(T)                                                  \
  JAX_DEVOPS_KERNEL(kSlabThreads) softmax_slabs_##T(const SlabParams p) {      \
    Slabs<SoftmaxSum<Compute<T>>, T>(p);                                       \
  }                                                                            \
  JAX_DEVOPS_KERNEL(kSlabThreads) softmax_grad_slabs_##T(const SlabParams p) { \
    Slabs<SoftmaxGradSum<Compute<T>>, T>(p);                                   \
  }
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_KERNELS)

}  // namespace jax_devops::gpu
