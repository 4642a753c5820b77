// The passes that may come before and after a product.
#include "gpu/kernels/product/epilogue.h"

namespace jax_devops::gpu::product {

template <class T>
JAX_DEVOPS_DEVICE void SumPartials(const SumParams& p) {
  const int64_t index = BlockIndex(p.grid) * kThreads + ThreadIndex();
  const auto [example, slow, fast] = Split(index, Radix<int64_t>{p.slow_size, p.fast_size});
  if (example >= p.batch.count) return;
  const int64_t slice = p.slow_size.value * p.partial_pitch;
  const int splits = p.splits.value;
  const Compute<T>* partial = static_cast<const Compute<T>*>(p.partials) +
                              example * splits * slice + slow * p.partial_pitch + fast;
  Compute<T> sum = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) sum += partial[split * slice];
  const int64_t row = p.out.rows_fastest ? fast : slow, column = p.out.rows_fastest ? slow : fast;
  Emit<T, 1>(p.out, p.batch.At(example), row, FindRow(p.out, row), column, {sum});
}

template <class T>
JAX_DEVOPS_DEVICE void Repack(const RepackParams& p) {
  const int64_t index = BlockIndex(p.grid) * kThreads + ThreadIndex();
  if (index >= p.packs.count) return;
  const auto at = p.packs.At(index);
  const T* from = static_cast<const T*>(p.from) + at[RepackParams::kFrom];
  const int channels = Min<int64_t>(p.channels - at[RepackParams::kChannel], kPackSize<T>);
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) {
    // Loading the last channel again costs less than a branch.
    const T value = *from;
    pack[i] = i < channels ? value : 0;
    from += i + 1 < channels ? p.channel_stride : 0;
  }
  StorePack(static_cast<T*>(p.to) + at[RepackParams::kTo], pack);
}

#define JAX_DEVOPS_KERNELS(T) \
  JAX_DEVOPS_KERNEL(kThreads) sum_partials_##T(const SumParams p) { SumPartials<T>(p); }
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_KERNELS)

JAX_DEVOPS_KERNEL(kThreads) repack_2(const RepackParams p) { Repack<uint16_t>(p); }
JAX_DEVOPS_KERNEL(kThreads) repack_4(const RepackParams p) { Repack<uint32_t>(p); }

}  // namespace jax_devops::gpu::product
