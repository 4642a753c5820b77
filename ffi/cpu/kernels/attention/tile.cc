#include "cpu/kernels/attention/tile.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention {
namespace {

// The rare partial vector goes out of line, which keeps the unrolled squares small.
template <class T>
[[gnu::noinline]] void LoadEdge(Vec<T>* square, const T* from, const Row* rows,
                                int64_t Row::* start, int64_t width) {
#pragma GCC unroll 1
  for (int r = 0; r < kLanes<T>; ++r) square[r] = Load(from + rows[r].*start, width);
}

// Calls use(j, vector) with element j of a vector of rows, for j up to `width` in whole vectors.
template <class T, class Use>
JAX_DEVOPS_SIMD void ForEachColumn(const T* from, const Row* rows, int64_t Row::* start,
                                   int64_t width, const Use& use) {
  for (int64_t j = 0; j < width; j += kLanes<T>) {
    Vec<T> square[kLanes<T>], edge[kLanes<T>];
    if (width - j >= kLanes<T>) {
#pragma GCC unroll 16
      for (int r = 0; r < kLanes<T>; ++r) square[r] = Load(from + rows[r].*start + j);
    } else {
      LoadEdge(edge, from + j, rows, start, width - j);
#pragma GCC unroll 16
      for (int r = 0; r < kLanes<T>; ++r) square[r] = edge[r];
    }
    Transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i) use(j + i, square[i]);
  }
}

template <class C>
void AddBias(Lines<C> scores, const Tile<C>& tile, const ops::AttentionInputs& op, int64_t first,
             int64_t keys) {
  alignas(64) C memory[kKeyBlock * kTileRows<C>];
  const Lines<C> bias{memory, op.bias_column ? kTileRows<C> : 0};
  const Array from = Array{op.bias_dtype, op.bias} + first * op.bias_column;
  tile.Gather({memory, kTileRows<C>}, from, &Row::bias, op.bias_column ? keys : 1, 1);
  for (int64_t r = 0; r < tile.count; r += kLanes<C>) {
    for (int64_t j = 0; j < keys; ++j)
      Store(scores[j] + r, Load(scores[j] + r) + Load(bias[j] + r));
  }
}

// Transposes the mask a lane's worth of bytes at a time, and then tests each byte.
template <class C>
void ApplyMask(Lines<C> scores, const Row* rows, const uint8_t* mask, int64_t keys) {
  using Bits = BitsOf<Vec<C>>;
  for (int64_t first = 0; first < keys; first += kVectorBytes) {
    const int64_t count = Min<int64_t>(kVectorBytes, keys - first);
    Bits words[kLanes<C>] = {};
#pragma GCC unroll 1
    for (int r = 0; r < kLanes<C>; ++r) CopyBytes(&words[r], mask + rows[r].mask + first, count);
    Transpose(words);
    for (int64_t j = 0; j < count; ++j) {
      const Bits seen = words[j / sizeof(C)] >> (j % sizeof(C) * 8) & 0xff;
      Store(scores[first + j], seen == 0 ? Splat(-kInfinity<C>) : Load(scores[first + j]));
    }
  }
}

template <class C>
void ApplyLimits(Lines<C> scores, const Row* rows, int64_t first, int64_t keys) {
  C limits[kLanes<C>];
  int64_t least = keys;
  for (int r = 0; r < kLanes<C>; ++r) {
    const int64_t limit = Clamp(rows[r].keys.limit - first, 0, keys);
    limits[r] = static_cast<C>(limit);
    least = Min(least, limit);
  }
  for (int64_t j = least; j < keys; ++j) {
    Store(scores[j], Load(limits) > static_cast<C>(j) ? Load(scores[j]) : Splat(-kInfinity<C>));
  }
}

template <class C>
void ApplyStarts(Lines<C> scores, const Row* rows, int64_t first, int64_t keys) {
  C starts[kLanes<C>];
  int64_t most = 0;
  for (int r = 0; r < kLanes<C>; ++r) {
    const int64_t start = Clamp(rows[r].keys.start - first, 0, keys);
    starts[r] = static_cast<C>(start);
    most = Max(most, start);
  }
  for (int64_t j = 0; j < most; ++j) {
    Store(scores[j], Load(starts) > static_cast<C>(j) ? Splat(-kInfinity<C>) : Load(scores[j]));
  }
}

// The register-tiled product, over all lines of kVectors vectors.
template <int kVectors, bool kPaired, class C>
void MultiplyVectors(Lines<C> c, Scalars<C> a, Lines<C> b, int64_t lines, int64_t depth,
                     const C* keep) {
  constexpr int kLines = kVectors == 1 ? 8 : 4;  // Eight accumulators hide an FMA's latency.
  for (int64_t line = 0; line < lines; line += kLines) {
    Vec<C> sums[kLines][kVectors] = {};
    const C *scalars = a.data + line * a.line, *vectors = b.data;
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k, scalars += a.step, vectors += b.pitch) {
      Vec<C> right[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) right[v] = Load(vectors + v * kLanes<C>);
#pragma GCC unroll 8
      for (int i = 0; i < kLines; ++i) {
        const Vec<C> left = Splat(scalars[i * a.line]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (kPaired) {
            sums[i][v] = products::DotPairs(left, right[v], sums[i][v]);
          } else {
            sums[i][v] = Fma(left, right[v], sums[i][v]);
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kLines; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        C* to = c[line + i] + v * kLanes<C>;
        Store(to, keep ? Fma(Load(to), Load(keep + v * kLanes<C>), sums[i][v]) : sums[i][v]);
      }
    }
  }
}

template <bool kPaired, class C>
void MultiplyLanes(Lines<C> c, Scalars<C> a, Lines<C> b, Extent extent, const C* keep) {
  for (int64_t left = CeilDiv(extent.lanes, kLanes<C>), lane = 0; left > 0;) {
    // Two and two run faster than three and one.
    const int64_t vectors = left == kTileVectors + 1 ? left - 2 : Min<int64_t>(left, kTileVectors);
    const auto multiply = vectors == 1   ? MultiplyVectors<1, kPaired, C>
                          : vectors == 2 ? MultiplyVectors<2, kPaired, C>
                          : vectors == 3 ? MultiplyVectors<3, kPaired, C>
                                         : MultiplyVectors<kTileVectors, kPaired, C>;
    multiply(c.From(0, lane), a, b.From(0, lane), extent.lines, extent.depth,
             keep ? keep + lane : nullptr);
    left -= vectors;
    lane += vectors * kLanes<C>;
  }
}

}  // namespace

template <class C>
void Tile<C>::Describe(const Head& head, int64_t first, int64_t available) {
  for (int64_t r = 0; r < Min(kTileRows<C>, available); ++r) rows[r] = head.At(first + r);
  Summarize(available);
}

template <class C>
void Tile<C>::Summarize(int64_t available) {
  count = Min(kTileRows<C>, available);
  seen = {}, clear = rows[0].keys, has_holes = false;
  for (int64_t r = 0; r < count; ++r) {
    seen = seen | rows[r].keys;
    clear = clear & Span{rows[r].keys.start, rows[r].clear};
    has_holes |= rows[r].clear < rows[r].keys.limit;
  }
  for (int64_t r = count; r % kLanes<C>; ++r) rows[r] = rows[count - 1];
}

template <class C>
void Tile<C>::Gather(Lines<C> to, Array from, int64_t Row::* start, int64_t width, C factor) const {
  const auto gather = [&]<class T>() {
    for (int64_t r = 0; r < count; r += kLanes<C>) {
      ForEachColumn(static_cast<const T*>(from.data), rows + r, start, width,
                    [&](int64_t j, Vec<C> x) JAX_DEVOPS_INLINED { Store(to[j] + r, x * factor); });
    }
  };
  if (SizeOf(from.dtype) == sizeof(C) || sizeof(C) == sizeof(float)) {
    return WithStoredType<C>(from.dtype, gather);
  }
  // A float32 bias beside float64 operands.
  for (int64_t r = 0; r < RoundUp(count, kLanes<C>); ++r) {
    const float* row = static_cast<const float*>(from.data) + rows[r].*start;
    for (int64_t j = 0; j < width; ++j) to[j][r] = factor * row[j];
  }
}

template <class C>
void Tile<C>::Cap(Lines<C> scores, int64_t keys, double softcap, Lines<C> slopes) const {
  const Softcap<C> cap(softcap);
  for (int64_t r = 0; r < count; r += kLanes<C>) {
    for (int64_t j = 0; j < keys; ++j) {
      const auto capped = cap(Load(scores[j] + r));
      Store(scores[j] + r, capped.score);
      if (slopes.data) Store(slopes[j] + r, capped.slope);
    }
  }
}

template <class C>
void Tile<C>::Restrict(Lines<C> scores, const ops::AttentionInputs& op, int64_t first,
                       int64_t keys) const {
  if (op.bias) AddBias(scores, *this, op, first, keys);
  for (int64_t r = 0; r < count; r += kLanes<C>) {
    if (first < clear.start) ApplyStarts(scores.From(0, r), rows + r, first, keys);
    if (first + keys <= clear.limit) continue;
    if (has_holes) ApplyMask(scores.From(0, r), rows + r, op.mask + first, keys);
    ApplyLimits(scores.From(0, r), rows + r, first, keys);
  }
}

template <class C>
void Matrices<C>::Multiply(Lines<C> c, Scalars<C> a, Lines<C> b, Extent extent, const C* keep) {
  MultiplyLanes<false>(c, a, b, extent, keep);
}

template <class C>
void Matrices<C>::MultiplyPairs(Lines<C> c, Scalars<C> a, Lines<C> b, Extent extent,
                                const C* keep) {
  MultiplyLanes<kMayPair<C>>(c, a, b, extent, keep);
}

template <class C>
void Matrices<C>::Copy(Lines<C> to, Array from, int64_t stride, int64_t rows, int64_t width) {
  WithStoredType<C>(from.dtype, [&]<class T>() {
    for (int64_t r = 0; r < rows; ++r) {
      const T* row = static_cast<const T*>(from.data) + r * stride;
      C* line = to[r];
      ForEachVector<T>(width, [&](int64_t j, int64_t lanes)
                                  JAX_DEVOPS_INLINED { Store(line + j, Load(row + j, lanes)); });
    }
  });
}

template <class C>
void Matrices<C>::Untranspose(Lines<C> to, Lines<C> from, int64_t lines) {
  for (int64_t j = 0; j < lines; j += kLanes<C>) {
    Vec<C> square[kLanes<C>];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<C>; ++i) square[i] = Load(from[j + i]);
    Transpose(square);
#pragma GCC unroll 16
    for (int r = 0; r < kLanes<C>; ++r) Store(to[r] + j, square[r]);
  }
}

template struct Tile<float>;
template struct Tile<double>;
template struct Matrices<float>;
template struct Matrices<double>;

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::attention
