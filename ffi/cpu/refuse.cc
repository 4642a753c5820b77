#include "cpu/refuse.h"

#include "core/error.h"

namespace jax_devops::cpu {

void Refuse(const char* reason) { throw InvalidArgument(reason); }

}  // namespace jax_devops::cpu
