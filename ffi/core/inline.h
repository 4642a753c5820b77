#pragma once

// Marks a helper that every back end shares. Forced inlining keeps the linker from handing baseline
// code a copy that was compiled for AVX-512, and clang makes constexpr functions callable on a GPU.
#define JAX_DEVOPS_INLINE [[gnu::always_inline]] constexpr
