#include <dlfcn.h>
#include <link.h>

#include <stdexcept>

#include "gpu/runtime/driver.h"

namespace jax_devops::gpu {

// Loading a copy of our own would give a second runtime, which knows nothing of XLA's streams.
Library::Library(std::initializer_list<const char*> names, const char* if_missing) {
  for (const char* name : names) {
    handle_ = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle_) continue;
    const link_map* map = nullptr;
    path_ = dlinfo(handle_, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : name;
    return;
  }
  throw std::runtime_error(if_missing);
}

void* Library::Find(const char* name) const {
  void* symbol = dlsym(handle_, name);
  if (!symbol) throw std::runtime_error(path_ + " lacks the function " + name);
  return symbol;
}

}  // namespace jax_devops::gpu
