// Embeds the compiled modules that CMake lists in image_list.inc.
#include "gpu/images.h"

// clang-format off
#define JAX_DEVOPS_IMAGE(vendor, arch, module, symbol, path) \
  asm(".pushsection .rodata\n"                               \
      ".balign 256\n"                                        \
      ".globl " #symbol "\n"                                 \
      ".hidden " #symbol "\n"                                \
      #symbol ":\n"                                          \
      ".incbin \"" path "\"\n"                               \
      ".byte 0\n"                                            \
      ".popsection");                                        \
  extern "C" const char symbol[];
// clang-format on
#include "image_list.inc"
#undef JAX_DEVOPS_IMAGE

namespace jax_devops::gpu {

#define JAX_DEVOPS_IMAGE(vendor, arch, module, symbol, path) {Vendor::vendor, arch, module, symbol},
const Image kImages[] = {
#include "image_list.inc"
    {}};

}  // namespace jax_devops::gpu
