// Tables of the windows over each pixel, from which the gradients gather.
#pragma once

#include "cpu/kernels/pooling/geometry.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling {

struct Gradient : ops::PoolPlanes {
  const void* dy;
  const int32_t* argmax;
  void* dx;
  bool count_padding;
};

// A row or a column of windows, as a pixel beneath sees it. Offsets and taps of the two add up, and
// weights multiply.
template <class C>
struct Source {
  int64_t offset;  // In dy.
  UnsignedOfSize<sizeof(C)> tap;
  C weight;
};

// A column for each lane, all within one vector of dy. That vector may leave the array.
template <class C>
struct LaneSources {
  int64_t offset;
  BitsOf<Vec<C>> tap, lane;
  Vec<C> weight;  // 0 where the lane has none.
};

template <class Item>
struct List {
  const Item *first, *last;
  JAX_DEVOPS_SIMD const Item* begin() const { return first; }
  JAX_DEVOPS_SIMD const Item* end() const { return last; }
};

// Lists of at most `length` items.
template <class Item>
class Lists {
 public:
  Lists(int64_t count, int64_t length) : items_(count * length), ends_(count + 1) {
    ends_[0] = items_.data();
  }

  void Clear() { count_ = 0; }
  void StartList() { ++count_, ends_[count_] = ends_[count_ - 1]; }
  Item& Add() { return *ends_[count_]++; }
  // List i lies between bounds i and i + 1.
  const Item* const* bounds() const { return ends_.data(); }
  List<Item> all() const { return {ends_[0], ends_[count_]}; }

 private:
  Scratch<Item> items_;
  Scratch<Item*> ends_;
  int64_t count_ = 0;
};

// The most windows that lie over a run of pixels which start that many windows apart.
inline int64_t MostOver(const Axis& axis, int64_t spread = 0) {
  return Min(CeilDiv(axis.kernel, axis.stride), axis.output + spread);
}

// A list for each row of one plane of the tile.
template <class C>
void ListRows(const Gradient& p, const Tile& tile, Lists<Source<C>>& lists) {
  const C usual = 1 / static_cast<C>(TapCount(p));
  lists.Clear();
  for (int64_t d = tile.d.begin; d < tile.d.end; ++d) {
    const Span ds = WindowsOver(p.d, d);
    for (int64_t h = tile.h.begin; h < tile.h.end; ++h) {
      const Span hs = WindowsOver(p.h, h);
      lists.StartList();
      for (int64_t i = ds.begin; i < ds.end; ++i) {
        for (int64_t j = hs.begin; j < hs.end; ++j) {
          Source<C>& row = lists.Add();
          row.offset = (i * p.h.output + j) * p.w.output * p.channels;
          row.tap = ((d - Start(p.d, i)) * p.h.kernel + h - Start(p.h, j)) * p.w.kernel;
          row.weight = usual;
          if (p.count_padding) continue;
          row.weight = 1 / static_cast<C>(PixelsOf(p.d, i).size() * PixelsOf(p.h, j).size());
        }
      }
    }
  }
}

// How a row of dx is cut into vectors.
enum Lanes {
  kChannels,  // Of one pixel.
  kPixels,    // Whole pixels, whose windows lie as they do.
  kPairs,     // Even pixels and odd ones apart, so that the same holds for a stride of 2.
  kPermuted,  // Whole pixels, for any stride.
};

// A list for each pixel.
template <Lanes, class C>
void ListColumns(const Gradient& p, Span pixels, Lists<Source<C>>& lists) {
  lists.Clear();
  for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
    const Span windows = WindowsOver(p.w, pixel);
    lists.StartList();
    for (int64_t i = windows.begin; i < windows.end; ++i) {
      Source<C>& column = lists.Add();
      column.offset = i * p.channels;
      column.tap = pixel - Start(p.w, i);
      column.weight = p.count_padding ? 1 : 1 / static_cast<C>(PixelsOf(p.w, i).size());
    }
  }
}

// A list for each vector. Its last item has each lane's last window, and so on backwards.
template <Lanes kLanesAre, class C>
void ListColumns(const Gradient& p, Span pixels, Lists<LaneSources<C>>& lists) {
  using Taps = BitsOf<Vec<C>>;
  using Tap = LaneOf<Taps>;
  constexpr int kSpacing = kLanesAre == kPairs ? 2 : 1;
  constexpr int64_t kFar = int64_t{1} << 31;     // Beyond any window, and within a Tap.
  const auto divided = [](Taps n, int64_t by) {  // Exact for the few lanes that there are.
    const Vec<C> real = __builtin_convertvector(BitCast<IntsOf<Taps>>(n), Vec<C>) + C{0.5};
    return BitCast<Taps>(__builtin_convertvector(real * (1 / static_cast<C>(by)), IntsOf<Taps>));
  };
  const Axis w = p.w;
  const Taps lanes = BitCast<Taps>(LaneIndex<C>()), places = divided(lanes, p.channels);
  const Taps offsets = places * kSpacing, channels = lanes - places * Tap(p.channels);
  const int64_t step = kLanes<C> / p.channels * kSpacing, period = Min(w.stride, step);
  const int64_t earlier = Strides(w, w.kernel - 1);
  lists.Clear();
  for (int64_t first = pixels.begin; first < pixels.end; first += step) {
    for (int64_t pixel = first; pixel < first + kSpacing; ++pixel) {
      // Each lane's last window is `later` than the first lane's.
      const int64_t last = Strides(w, pixel + w.pad), to_next = Start(w, last + 1) - pixel;
      const Taps later = divided(offsets + Tap(period - Min(to_next, period)), period);
      lists.StartList();
      for (int64_t i = Max(last - earlier, -kLanes<C>); i <= Min(last, w.output - 1); ++i) {
        if (kLanesAre != kPermuted && pixel - Start(w, i) >= w.kernel) continue;
        const Taps tap = offsets + Tap(pixel - Start(w, i)) - later * Tap(w.stride);
        const Taps before = Min(tap, Tap(Min(pixel, kFar)) + offsets);
        const Taps after =
            Min(Tap(w.kernel) - tap, Tap(Min(w.input - pixel, kFar + step)) - offsets);
        const auto count = BitCast<IntsOf<Taps>>(before + after);
        const Vec<C> weight =
            p.count_padding ? Splat(C{1}) : 1 / __builtin_convertvector(count, Vec<C>);
        const auto exists = (tap < Tap(w.kernel)) & (later >= Tap(Max(-i, 0))) &
                            (later < Tap(Min(w.output - i, kLanes<C>)));
        lists.Add() = {i * p.channels, tap, later * Tap(p.channels) + channels,
                       exists ? weight : 0};
      }
    }
  }
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::pooling
