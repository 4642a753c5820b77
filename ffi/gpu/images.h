#pragma once

#include "core/stream.h"

namespace jax_devops::gpu {

// One embedded module: an AMD code object, or PTX text that ends in a zero byte.
struct Image {
  Vendor vendor;
  const char* architecture;
  const char* module;
  const char* data;
};

// Ends with an entry whose `data` is null.
extern const Image kImages[];

}  // namespace jax_devops::gpu
