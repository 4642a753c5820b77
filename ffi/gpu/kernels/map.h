// How elementwise kernels walk their arrays.
#pragma once

#include "gpu/device/pack.h"
#include "gpu/kernels/elementwise.h"

namespace jax_devops::gpu {

// A thread's share: kPacks packs of N elements, a block's width apart.
template <int N, int kPacks>
struct ThreadTile {
  static constexpr int kSize = N * kPacks;
  int64_t first, end;

  // Elements past the end read as 0.
  template <class T, class Value, class Convert>
  JAX_DEVOPS_DEVICE void Load(const void* x, Value (&values)[kSize], Convert convert) const {
    Pack<T, N> packs[kPacks] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (At(k) < end) packs[k] = LoadPack<N>(static_cast<const T*>(x) + At(k));
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = convert(packs[i / N][i % N]);
  }

  template <class T, class Value, class Convert>
  JAX_DEVOPS_DEVICE void Store(void* y, const Value (&values)[kSize], Convert convert) const {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      Pack<T, N> pack;
#pragma unroll
      for (int i = 0; i < N; ++i) pack[i] = convert(values[k * N + i]);
      if (At(k) < end) StorePack(static_cast<T*>(y) + At(k), pack);
    }
  }

  JAX_DEVOPS_DEVICE int64_t At(int k) const { return first + k * kElementwiseThreads * N; }
};

template <int N, class Work>
JAX_DEVOPS_DEVICE void WithShare(const Elements& p, Work work) {
  const int64_t block = BlockIndex(p.grid), packed = p.packs * N;
  if (block < p.pack_blocks) {
    const int64_t pack = block * kElementwisePacks * kElementwiseThreads + ThreadIndex();
    work(ThreadTile<N, kElementwisePacks>{pack * N, packed});
  } else {
    const int64_t element = (block - p.pack_blocks) * kElementwiseThreads + ThreadIndex();
    work(ThreadTile<1, 1>{packed + element, p.count});
  }
}

// y = function(x)
template <class T, class Function>
JAX_DEVOPS_DEVICE void Map(const Elements& p, Function function) {
  WithShare<kPackSize<T>>(p, [&](auto share) {
    T values[share.kSize];
    share.template Load<T>(p.x, values, [](T x) { return x; });
    share.template Store<T>(p.y, values, [&](T x) { return static_cast<T>(function(x)); });
  });
}

}  // namespace jax_devops::gpu
