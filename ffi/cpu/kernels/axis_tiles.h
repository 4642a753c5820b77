// How an op that normalizes along one axis cuts up an [outer, length, inner] array.
#pragma once

#include "cpu/kernels/walk.h"
#include "ops/axis_shape.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

// Rows up to this length are transposed, so that each lane has a row and nothing is reduced across
// lanes. For longer rows the transposes cost more than the reductions.
constexpr int64_t kShortRow = 32;
// Long rows are cut into pieces that stay in L1 between passes, and that threads can share. The cut
// never depends on the thread count, so neither does the order of a sum.
constexpr int64_t kRowPiece = 2048;
// Along an inner axis, a strip of up to this many vectors is walked down: enough to stream from
// memory.
constexpr int64_t kStripVectors = 64;
// A sum down a strip restarts after this many rows, which keeps its rounding error small.
constexpr int64_t kSumRows = 256;

// Up to kLanes dense short rows, transposed: columns[j] holds element j of each.
template <class T>
class ShortRows {
 public:
  // `available` counts the rows from the first one to the end of the caller's range.
  ShortRows(int64_t length, int64_t available)
      : length_(length),
        whole_((available - kLanes<T>)*length >= kLanes<T>),
        rows_(Min<int64_t>(available, kLanes<T>)) {}

  void Read(Vec<T>* columns, const T* rows) const {
    for (int64_t j = 0; j < length_; j += kLanes<T>) {
      Vec<T> tile[kLanes<T>];
      if (whole_) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes<T>; ++i) tile[i] = Load(rows + i * length_ + j);
        TransposeTo(columns + j, tile);
      } else {
        ReadEdge(columns + j, rows + j, length_ - j);
      }
    }
  }

  // A whole vector runs on into the next row, which a later store then puts right.
  void Write(T* rows, const Vec<T>* columns) const {
    for (int64_t j = (length_ - 1) / kLanes<T> * kLanes<T>; j >= 0; j -= kLanes<T>) {
      if (whole_) {
        Vec<T> tile[kLanes<T>];
        TransposeTo(tile, columns + j);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes<T>; ++i) Store(rows + i * length_ + j, tile[i]);
      } else {
        WriteEdge(rows + j, columns + j, length_ - j);
      }
    }
  }

 private:
  JAX_DEVOPS_SIMD static void TransposeTo(Vec<T>* to, const Vec<T>* from) {
    Vec<T> tile[kLanes<T>];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i) tile[i] = from[i];
    Transpose(tile);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i) to[i] = tile[i];
  }

  void ReadEdge(Vec<T>* columns, const T* rows, int64_t width) const {
    Vec<T> tile[kLanes<T>] = {};
#pragma GCC unroll 1
    for (int i = 0; i < rows_; ++i) tile[i] = Load(rows + i * length_, width);
    TransposeTo(columns, tile);
  }

  void WriteEdge(T* rows, const Vec<T>* columns, int64_t width) const {
    Vec<T> tile[kLanes<T>];
    TransposeTo(tile, columns);
#pragma GCC unroll 1
    for (int i = 0; i < rows_; ++i) Store(rows + i * length_, tile[i], width);
  }

  int64_t length_;
  bool whole_;  // Whether a vector that overruns the last of these rows stays within the range.
  int64_t rows_;
};

// Calls body(offset, width) for strips of columns; `cost` is in nanoseconds per element.
template <class T, class Body>
void ForEachStrip(const ops::AxisShape& op, const Pool& pool, double cost, const Body& body) {
  constexpr int64_t kCacheLine = 64 / sizeof(T);
  const int threads = UsefulThreads(pool, cost * op.outer * op.length * op.inner);
  const int64_t wanted =
      Max(CeilDiv(op.inner, kStripVectors * kLanes<T>), CeilDiv(threads, op.outer));
  const int64_t width = RoundUp(CeilDiv(op.inner, wanted), kCacheLine);
  const int64_t strips = CeilDiv(op.inner, width);
  ParallelRanges(
      pool, op.outer * strips, cost * op.length * width, [&](int64_t begin, int64_t end) {
        for (int64_t item = begin; item < end; ++item) {
          const int64_t column = item % strips * width;
          body(item / strips * op.length * op.inner + column, Min(width, op.inner - column));
        }
      });
}

// totals[v] = the sum over all rows of term(row * inner + column, v, lanes), for each vector v of a
// strip.
template <class T, class Term>
JAX_DEVOPS_SIMD void SumStrip(Vec<T>* totals, int64_t length, int64_t inner, int64_t width,
                              const Term& term) {
  const int64_t vectors = CeilDiv(width, kLanes<T>);
  for (int64_t v = 0; v < vectors; ++v) totals[v] = Vec<T>{};
  for (int64_t first = 0; first < length; first += kSumRows) {
    Vec<T> sums[kStripVectors];
    for (int64_t v = 0; v < vectors; ++v) sums[v] = Vec<T>{};
    for (int64_t row = first; row < Min(length, first + kSumRows); ++row) {
      ForEachVector<T>(width, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
        sums[i / kLanes<T>] += term(row * inner + i, i / kLanes<T>, lanes);
      });
    }
    for (int64_t v = 0; v < vectors; ++v) totals[v] += sums[v];
  }
}

// Normalizes dense rows in two passes over their pieces. summarize(offset, count) returns a piece's
// Summary, merge(summaries, pieces) updates those of one row, and finish(offset, count, summary)
// writes the piece. One thread takes a row, which is then still in its cache for the second pass,
// unless there are too few rows to go round.
template <class Summary, class Summarize, class Merge, class Finish>
void ForEachPiece(const ops::AxisShape& op, const Pool& pool, double cost,
                  const Summarize& summarize, const Merge& merge, const Finish& finish) {
  constexpr int kRowsPerThread = 4;  // With fewer, threads that get one more hold up the rest.
  const int64_t length = op.length, pieces = CeilDiv(length, kRowPiece);
  const int threads = UsefulThreads(pool, cost * op.outer * length);
  const auto size = [&](int64_t piece) { return Min(kRowPiece, length - piece * kRowPiece); };
  if (pieces == 1 || threads == 1 || op.outer >= kRowsPerThread * threads ||
      op.outer % threads == 0) {
    return ParallelRanges(pool, op.outer, cost * length, [&](int64_t begin, int64_t end) {
      const Scratch<Summary> summaries(pieces);
      for (int64_t start = begin * length; start < end * length; start += length) {
        for (int64_t p = 0; p < pieces; ++p) {
          summaries[p] = summarize(start + p * kRowPiece, size(p));
        }
        merge(summaries.data(), pieces);
        for (int64_t p = pieces; p-- > 0;) finish(start + p * kRowPiece, size(p), summaries[p]);
      }
    });
  }
  const Scratch<Summary> summaries(op.outer * pieces);
  for (int pass = 0; pass < 2; ++pass) {
    const bool first_pass = pass == 0;
    ParallelRanges(pool, op.outer * pieces, cost * kRowPiece, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t p = item % pieces, start = item / pieces * length + p * kRowPiece;
        if (first_pass) {
          summaries[item] = summarize(start, size(p));
        } else {
          finish(start, size(p), summaries[item]);
        }
      }
    });
    for (int64_t row = 0; first_pass && row < op.outer; ++row) {
      merge(summaries.data() + row * pieces, pieces);
    }
  }
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
