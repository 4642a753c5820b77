// Copies that widen and reorder. A last, partial vector steps back to overlap the one before it,
// since partial stores are slow without AVX-512.
#include "cpu/kernels/gemm/matrix.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {
namespace {

template <class T, class F>
void CopyRows(const T* from, int64_t step, int64_t rows, int64_t columns, F* to, int64_t stride) {
  const int64_t last = columns - kLanes<F>;
  for (int64_t i = 0; i < rows; ++i, from += step, to += stride) {
    if (last < 0) {
      Store(to, Load(from, columns), columns);
      continue;
    }
    for (int64_t j = 0; j < last; j += kLanes<F>) Store(to + j, Load(from + j));
    Store(to + last, Load(from + last));
  }
}

// The even lanes of two vectors that overlap by one, so that the second ends on an even element.
constexpr int EvenOfOverlapping(int i, int lanes) { return 2 * i + (2 * i >= lanes); }

template <class T, class F>
void CopyEverySecond(const T* from, int64_t step, int64_t rows, int64_t columns, F* to,
                     int64_t stride) {
  for (int64_t i = 0; i < rows; ++i, from += step, to += stride) {
    for (int64_t next = 0; next < columns; next += kLanes<F>) {
      const int64_t j = Min(next, columns - kLanes<F>);
      const T* pair = from + 2 * j;
      Store(to + j, Shuffle<EvenOfOverlapping>(Load(pair), Load(pair + kLanes<F> - 1)));
    }
  }
}

// `from` holds the columns, which lie `step` apart.
template <class T, class F>
void CopyColumns(const T* from, int64_t step, int64_t rows, int64_t columns, F* to,
                 int64_t stride) {
  constexpr int kSide = kLanes<F>;
  const int64_t height = Min(rows, kSide), width = Min(columns, kSide);
  for (int64_t next_j = 0; next_j < columns; next_j += kSide) {
    for (int64_t next_i = 0; next_i < rows; next_i += kSide) {
      const int64_t i = Min(next_i, rows - height), j = Min(next_j, columns - width);
      const T* source = from + j * step + i;
      F* target = to + i * stride + j;
      if (height == kSide && width == kSide) {
        Vec<F> block[kSide];
        JAX_DEVOPS_UNROLL for (int r = 0; r < kSide; ++r) block[r] = Load(source + r * step);
        Transpose(block);
        JAX_DEVOPS_UNROLL for (int r = 0; r < kSide; ++r) Store(target + r * stride, block[r]);
      } else {
        Vec<F> block[kSide];
#pragma GCC unroll 1
        for (int r = 0; r < kSide; ++r) block[r] = Load(source + Min(width - 1, r) * step, height);
        Transpose(block);
#pragma GCC unroll 1
        for (int r = 0; r < height; ++r) Store(target + r * stride, block[r], width);
      }
    }
  }
}

template <class T, class F>
void GatherAs(const Matrix& from, int64_t rows, int64_t columns, F* to, int64_t stride) {
  const T* data = from.start.as<T>();
  if (from.column == 1) return CopyRows(data, from.row, rows, columns, to, stride);
  if (from.row == 1 && rows > 2 && columns > 2) {
    return CopyColumns(data, from.column, rows, columns, to, stride);
  }
  if (from.column == 2 && columns >= kLanes<F>) {
    return CopyEverySecond(data, from.row, rows, columns, to, stride);
  }
  for (int64_t i = 0; i < rows; ++i) {
    const T* source = data + i * from.row;
#pragma GCC unroll 4
    for (int64_t j = 0; j < columns; ++j) to[i * stride + j] = Widen(source[j * from.column]);
  }
}

}  // namespace

template <class F>
void Gather(const Matrix& from, int64_t rows, int64_t columns, F* to, int64_t stride) {
  WithFloatType(from.start.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<Compute<T>, F>) GatherAs<T>(from, rows, columns, to, stride);
  });
}

template void Gather(const Matrix&, int64_t, int64_t, float*, int64_t);
template void Gather(const Matrix&, int64_t, int64_t, double*, int64_t);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
