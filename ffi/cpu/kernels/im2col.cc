// im2col and col2im. Each tap of the window pairs a rectangle of outputs with a strided rectangle
// of the image, so the inner loops test no bounds.
#include "ops/im2col.h"
#include "cpu/kernels/walk.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace {

// Elements in a tile that is written twice or more, and so should stay in L1.
constexpr int64_t kTile = 2048;

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Output o of one tap reads input o * stride + shift.
struct Tap {
  int64_t stride, shift;

  Tap(const ops::WindowAxis& axis, int64_t tap)
      : stride(axis.stride), shift(tap * axis.dilation - axis.pad) {}

  int64_t Input(int64_t output) const { return output * stride + shift; }

  // Those of `outputs` that read within `inputs`.
  Range Reading(Range inputs, Range outputs) const {
    const auto first_from = [&](int64_t input) {
      const int64_t distance = Max<int64_t>(input - shift, 0);
      return Clamp(stride == 1 ? distance : CeilDiv(distance, stride), outputs.begin, outputs.end);
    };
    return {first_from(inputs.begin), first_from(inputs.end)};
  }
};

// Calls body(plane, rows, columns) on tiles of a stack of planes. A tile has whole rows, or a piece
// of one, so it is contiguous.
template <class Body>
void ForEachTile(const Pool& pool, int64_t planes, int64_t height, int64_t width, double cost,
                 const Body& body) {
  const int64_t columns = Min(width, kTile), rows = Min(height, kTile / columns);
  const int64_t down = CeilDiv(height, rows), across = CeilDiv(width, columns);
  ParallelRanges(
      pool, planes * down * across, cost * rows * columns, [&](int64_t begin, int64_t end) {
        int64_t plane = begin / across / down;
        int64_t top = begin / across % down * rows, left = begin % across * columns;
        for (int64_t tile = begin; tile < end; ++tile) {
          body(plane, Range{top, Min(height, top + rows)}, Range{left, Min(width, left + columns)});
          if ((left += columns) < width) continue;
          left = 0;
          if ((top += rows) >= height) top = 0, ++plane;
        }
      });
}

struct Bytes16 {
  uint64_t halves[2];
};

template <class T>
JAX_DEVOPS_SIMD void GatherRow(T* __restrict to, const T* __restrict from, int64_t count,
                               int64_t stride) {
  if (stride == 1) return CopyBytes(to, from, count * sizeof(T));
  int64_t i = 0;
  if constexpr (sizeof(T) <= 8) {
    for (; stride == 2 && i + kLanes<T> < count; i += kLanes<T>) {
      Store(to + i,
            Shuffle<lanes::Alternate<0>>(Load(from + 2 * i), Load(from + 2 * i + kLanes<T>)));
    }
  }
  for (; i < count; ++i) to[i] = from[i * stride];
}

template <class T>
void Unfold(T* to, const T* image, const ops::Window& window, Tap y, Tap x, Range rows,
            Range columns) {
  const int64_t in_row = window.w.input, out_row = window.w.output;
  const Range ys = y.Reading({0, window.h.input}, rows), xs = x.Reading({0, in_row}, columns);
  if (x.stride == 1 && y.stride == 1 && in_row == out_row && columns.size() == out_row &&
      ys.size() > 0 && xs.size() > 0) {
    // The rows lie equally far apart on both sides, so they move as one, with what is between them.
    const int64_t first = ys.begin * out_row + xs.begin, end = (ys.end - 1) * out_row + xs.end;
    const auto zero = [&](int64_t from, int64_t until) {
      __builtin_memset(to + from, 0, (until - from) * sizeof(T));
    };
    zero(rows.begin * out_row, first);
    CopyBytes(to + first, image + y.Input(ys.begin) * in_row + x.Input(xs.begin),
              (end - first) * sizeof(T));
    zero(end, rows.end * out_row);
    for (int64_t gap = xs.end; gap < out_row + xs.begin; ++gap) {
      for (int64_t row = ys.begin; row + 1 < ys.end; ++row) to[row * out_row + gap] = T{};
    }
    return;
  }
  if (ys.size() < rows.size() || xs.size() < columns.size()) {
    __builtin_memset(to + rows.begin * out_row + columns.begin, 0,
                     rows.size() * columns.size() * sizeof(T));
  }
  if (xs.size() == 0) return;
  for (int64_t row = ys.begin; row < ys.end; ++row) {
    GatherRow(to + row * out_row + xs.begin, image + y.Input(row) * in_row + x.Input(xs.begin),
              xs.size(), x.stride);
  }
}

template <class T>
void Im2col(const ops::Im2col& op, const Pool& pool) {
  const ops::WindowAxis &h = op.window.h, &w = op.window.w;
  const int64_t taps = h.kernel * w.kernel;
  ForEachTile(pool, op.images * op.channels * taps, h.output, w.output,
              StreamNanoseconds(2 * sizeof(T)), [&](int64_t plane, Range rows, Range columns) {
                const int64_t tap = plane % taps;
                Unfold(static_cast<T*>(op.columns) + plane * h.output * w.output,
                       static_cast<const T*>(op.x) + plane / taps * h.input * w.input, op.window,
                       Tap(h, tap / w.kernel), Tap(w, tap % w.kernel), rows, columns);
              });
}

// `sums` has a vector of slack at its end, where the spare lanes add 0.
template <class T>
JAX_DEVOPS_SIMD void AddRow(Compute<T>* sums, const T* from, int64_t count, int64_t stride) {
  if (stride == 1) {
    ForEachVector<T>(count, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
      Store(sums + i, Load(sums + i) + Load(from + i, lanes));
    });
  } else {
    for (int64_t i = 0; i < count; ++i) sums[i * stride] += Widen(from[i]);
  }
}

// Sums all that falls on one tile of the image, so no two threads add to one pixel.
template <class T>
void Fold(T* image, const T* from, const ops::Window& window, Range rows, Range columns) {
  const ops::WindowAxis &h = window.h, &w = window.w;
  // Slack after every row: a load that half overlaps the row before would wait for its store.
  const int64_t pitch = columns.size() + kLanes<T>;
  const Scratch<Compute<T>> sums(rows.size() * pitch);
  Fill(sums.data(), 0, rows.size() * pitch);
  for (int64_t i = 0; i < h.kernel; ++i) {
    const Tap y(h, i);
    const Range ys = y.Reading(rows, {0, h.output});
    for (int64_t j = 0; j < w.kernel && ys.size() > 0; ++j) {
      const Tap x(w, j);
      const Range xs = x.Reading(columns, {0, w.output});
      const T* plane = from + (i * w.kernel + j) * h.output * w.output;
      for (int64_t row = ys.begin; row < ys.end && xs.size() > 0; ++row) {
        AddRow(&sums[(y.Input(row) - rows.begin) * pitch + x.Input(xs.begin) - columns.begin],
               plane + row * w.output + xs.begin, xs.size(), x.stride);
      }
    }
  }
  for (int64_t row = 0; row < rows.size(); ++row) {
    Convert(image + (rows.begin + row) * w.input + columns.begin, &sums[row * pitch],
            columns.size());
  }
}

}  // namespace

void Run(const ops::Im2col& op, const Pool& pool) {
  if (op.dtype == Dtype::kC128) return Im2col<Bytes16>(op, pool);
  WithUnsignedType(SizeOf(op.dtype), [&]<class T>() { Im2col<T>(op, pool); });
}

void Run(const ops::Col2im& op, const Pool& pool) {
  const ops::WindowAxis &h = op.window.h, &w = op.window.w;
  const int64_t pixels = h.input * w.input, terms = h.kernel * w.kernel * h.output * w.output;
  const double cost = StreamNanoseconds(2. * SizeOf(op.dtype) * (terms + pixels) / pixels);
  WithFloatType(op.dtype, [&]<class T>() {
    ForEachTile(pool, op.images * op.channels, h.input, w.input, cost,
                [&](int64_t plane, Range rows, Range columns) {
                  Fold(static_cast<T*>(op.x) + plane * pixels,
                       static_cast<const T*>(op.columns) + plane * terms, op.window, rows, columns);
                });
  });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
