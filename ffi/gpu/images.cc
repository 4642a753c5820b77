// Embeds the compiled modules that CMake lists in image_list.inc.
#include "gpu/images.h"

// clang-format off
#define JAX_DEVOPS_IMAGE(vendor, arch, module, path)          \
  asm(".pushsection .rodata\n"                                \
      ".balign 256\n"                                         \
      ".globl jax_devops_" #arch "_" #module "\n"             \
      ".hidden jax_devops_" #arch "_" #module "\n"            \
      "jax_devops_" #arch "_" #module ":\n"                   \
      ".incbin \"" path "\"\n"                                \
      ".byte 0\n"                                             \
      ".popsection");                                         \
  extern "C" const char jax_devops_##arch##_##module[];
// clang-format on
#include "image_list.inc"
#undef JAX_DEVOPS_IMAGE

namespace jax_devops::gpu {

#define JAX_DEVOPS_IMAGE(vendor, arch, module, path) \
  {Vendor::vendor, #arch, #module, jax_devops_##arch##_##module},
const Image kImages[] = {
#include "image_list.inc"
    {}};

}  // namespace jax_devops::gpu
