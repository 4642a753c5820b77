#pragma once

#include "core/planner.h"
#include "core/pool.h"
#include "ops/all.h"

namespace jax_devops::cpu {

template <class Op>
using Kernel = void (*)(const Op&, const Pool&, const Planner&);

template <class Op>
struct Entry {
  Kernel<Op> kernel;
};

struct TableName {
  const char* name;
};

// Every kernel of one instruction set.
#define JAX_DEVOPS_ENTRY(Op, name) , Entry<ops::Op>
struct Table : TableName JAX_DEVOPS_FOR_EACH_OP(JAX_DEVOPS_ENTRY) {};
#undef JAX_DEVOPS_ENTRY

namespace avx512 {
extern const Table kTable;
}
namespace avx2 {
extern const Table kTable;
}
namespace baseline {
extern const Table kTable;
}

}  // namespace jax_devops::cpu
