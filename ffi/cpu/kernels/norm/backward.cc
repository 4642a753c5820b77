// The gradient of the norms. With dz = dy * the activation's slope, and g = dz * scale:
//
//   dx = (g - mean(g) - normal * mean(g * normal)) * factor
//   dscale = sum(dz * normal), dbias = sum(dz)
#include "cpu/kernels/norm/tiling.h"
#include "cpu/kernels/simd/activation.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace norms {
namespace {

// Out of line, since each pass has several places for it.
template <class V>
[[gnu::noinline]] V SlopeAt(V z, ops::Activation activation) {
  WithActivation(activation,
                 [&]<ops::Activation kActivation>() { z = ActivationSlope<kActivation>(z); });
  return z;
}

// Adds the tile's share of dbias and dscale to `sums`, unless those are null.
template <bool kActivated, class T, bool kRowSets, bool kRowChannels>
void Differentiate(const Tile<T, kRowSets, kRowChannels>& tile, const T* dy,
                   Two<Compute<T>*> sums) {
  using V = Vec<T>;
  struct Terms {
    V normal, dz;
  };
  const auto terms = [x = tile.x, dy, activation = tile.op.activation](
                         const Point<V>& p, int64_t at, int64_t lanes) JAX_DEVOPS_INLINED {
    Terms t{p.Normal(Load(x + at, lanes)), Load(dy + at, lanes)};
    if constexpr (kActivated) t.dz *= SlopeAt(p.Affine(t.normal), activation);
    return t;
  };
  const auto add_unscaled = [=](Two<V> so_far, const Point<V>& p, int64_t at, int64_t lanes)
                                JAX_DEVOPS_INLINED {
                                  const auto [normal, dz] = terms(p, at, lanes);
                                  return Two<V>{so_far.first + dz, Fma(dz, normal, so_far.second)};
                                };
  tile.Measure();
  if constexpr (tile.kGrouped) {
    // A line has one scale, so one pass serves both the vectors and the means.
    tile.SumSets(add_unscaled);
    for (int64_t i = 0; i < tile.lines(); ++i) {
      if (sums.first) sums.first[i] += tile.means.first[i], sums.second[i] += tile.means.second[i];
      tile.means.first[i] *= *tile.scale.At(i), tile.means.second[i] *= *tile.scale.At(i);
    }
  } else {
    if (tile.out) {
      tile.SumSets([=](Two<V> so_far, const Point<V>& p, int64_t at, int64_t lanes)
                       JAX_DEVOPS_INLINED {
                         const auto [normal, dz] = terms(p, at, lanes);
                         const V g = dz * p.scale;
                         return Two<V>{so_far.first + g, Fma(g, normal, so_far.second)};
                       });
    }
    if (sums.first) tile.template Sum<kRowChannels>(sums, add_unscaled);
  }
  if (!tile.out) return;
  tile.AverageSets();
  if (!tile.op.centered) Fill(tile.means.first, Compute<T>{0}, tile.lines());
  tile.Write([=, next_dy = dy + tile.ahead](const Point<V>& p, int64_t at, int64_t lanes)
                 JAX_DEVOPS_INLINED {
                   __builtin_prefetch(next_dy + at, 0, 2);
                   const auto [normal, dz] = terms(p, at, lanes);
                   return Fma(normal, -p.means.second, dz * p.scale - p.means.first) * p.factor;
                 });
}

template <class T, bool kRowSets, bool kRowChannels>
void Backward(const ops::NormGrad& op, const Pool& pool,
              const Tiling<T, kRowSets, kRowChannels>& tiling) {
  using C = Compute<T>;
  using Tile = norms::Tile<T, kRowSets, kRowChannels>;
  // Each run of tiles has sums of its own: enough runs to share out, each short enough to round
  // little.
  constexpr int64_t kRunsPerThread = 4, kLongestRun = 64;
  const bool has_sums = op.dscale || op.dbias, activated = op.activation != ops::Activation::kNone;
  const int64_t tiles = tiling.tiles(), width = RoundUp(op.channels, kLanes<T>);
  const int64_t wanted =
      Max(CeilDiv(kRunsPerThread * pool.threads, op.batch.count), CeilDiv(tiles, kLongestRun));
  const int64_t parts = has_sums ? Min(tiles, wanted) : tiles;
  const int64_t size = has_sums ? op.batch.count * parts * 2 * width : 0;
  const Scratch<C> sums(size);
  ParallelElements(pool, size, Tile::kPassCost, [&](int64_t begin, int64_t end) {
    Fill(sums.data() + begin, C{0}, end - begin);
  });

  tiling.ForEachTile(pool, parts, activated ? 8 : 4,
                     [&](const Tile& tile, int64_t part, int64_t channel, int64_t offset) {
                       const T* dy = static_cast<const T*>(op.dy) + offset;
                       C* own = has_sums ? sums.data() + part * 2 * width + channel : nullptr;
                       const Two<C*> both{own, own ? own + width : nullptr};
                       if constexpr (Tile::kGrouped) {
                         if (activated) return Differentiate<true>(tile, dy, both);
                       }
                       Differentiate<false>(tile, dy, both);
                     });
  if (!has_sums) return;

  constexpr int64_t kStrip = 256;  // Channels whose sums one thread adds up.
  const int64_t strips = CeilDiv(op.channels, kStrip);
  const double cost = Tile::kPassCost * 2 * (parts + 1) * Min(op.channels, kStrip);
  ParallelRanges(pool, op.batch.count * strips, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t example = item / strips, channel = item % strips * kStrip;
      const int64_t count = Min(kStrip, op.channels - channel);
      const auto finish = [&](void* result, int64_t which) {
        if (!result) return;
        C* total = static_cast<C*>(result) + example * op.channels + channel;
        Fill(total, C{0}, count);
        Tile::AddParts(total, sums.data() + (example * parts * 2 + which) * width + channel, parts,
                       2 * width, count);
      };
      finish(op.dbias, 0), finish(op.dscale, 1);
    }
  });
}

}  // namespace
}  // namespace norms

void Run(const ops::NormGrad& op, const Pool& pool) {
  norms::WithTiling(op, norms::kBlockRows,
                    [&](const auto& tiling) { norms::Backward(op, pool, tiling); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
