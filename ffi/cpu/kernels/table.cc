#include "cpu/table.h"

#include "cpu/kernels/kernels.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace {

template <class Op>
constexpr Entry<Op> Find() {
  if constexpr (requires(Op op, Pool pool) { Run(op, pool); }) {
    return {[](const Op& op, const Pool& pool) { Run(op, pool); }};
  } else {
    return {nullptr};
  }
}

}  // namespace

#define JAX_DEVOPS_FIND(Op, name) , Find<ops::Op>()
constinit const Table kTable{{JAX_DEVOPS_ISA_NAME} JAX_DEVOPS_FOR_EACH_OP(JAX_DEVOPS_FIND)};
#undef JAX_DEVOPS_FIND

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
