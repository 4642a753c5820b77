#pragma once

namespace jax_devops::cpu {

// Throws InvalidArgument, for the kernels, which may call no inline function of the library.
[[noreturn]] void Refuse(const char* reason);

}  // namespace jax_devops::cpu
