#pragma once

#include <stdint.h>

#include "core/inline.h"

namespace jax_devops {

enum class Dtype : int32_t {
  kBool,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kC64,
  kC128,
};

JAX_DEVOPS_INLINE int SizeOf(Dtype dtype) {
  constexpr int kBytes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
  return kBytes[static_cast<int>(dtype)];
}

// The name that NumPy uses.
JAX_DEVOPS_INLINE const char* NameOf(Dtype dtype) {
  constexpr const char* kNames[] = {"bool",     "int8",    "int16",   "int32",     "int64",
                                    "uint8",    "uint16",  "uint32",  "uint64",    "float16",
                                    "bfloat16", "float32", "float64", "complex64", "complex128"};
  return kNames[static_cast<int>(dtype)];
}

JAX_DEVOPS_INLINE bool IsFloat(Dtype dtype) { return dtype >= Dtype::kF16 && dtype <= Dtype::kF64; }
JAX_DEVOPS_INLINE bool IsInteger(Dtype dtype) {
  return dtype >= Dtype::kI8 && dtype <= Dtype::kU64;
}
JAX_DEVOPS_INLINE bool IsComplex(Dtype dtype) { return dtype >= Dtype::kC64; }

// The type in which arithmetic on a float type is done.
JAX_DEVOPS_INLINE Dtype ComputeType(Dtype dtype) {
  return dtype == Dtype::kF64 ? Dtype::kF64 : Dtype::kF32;
}

}  // namespace jax_devops
