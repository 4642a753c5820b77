#pragma once

#include "core/batch.h"
#include "core/dtype.h"

namespace jax_devops::ops {

// (parts...) -> (out), all of one rank. Axes before `axis` broadcast. Attribute: axis.
// The result is [rows, row_length], and each part fills some of the columns.
struct Concat {
  struct Part {
    const void* data;
    Batch<1> rows;   // Where each row starts in `data`.
    int64_t length;  // Elements per row, at least 1: empty parts are left out.
    int64_t column;  // Where it starts in a row of the result.
  };
  Dtype dtype;
  const Part* parts;  // Host memory that lives as long as the call.
  int64_t part_count;
  void* out;
  int64_t rows, row_length;
};

}  // namespace jax_devops::ops
