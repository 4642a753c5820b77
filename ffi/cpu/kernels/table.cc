// Everything in this folder is compiled once per instruction set, inside the namespace
// JAX_DEVOPS_ISA. An op has a CPU target if some file here defines Run for its struct. Run takes a
// Planner too if the op has several plans.
#include "cpu/table.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

template <class Op>
void Run(const Op&, const Pool&) = delete;

#include "cpu_kernels.inc"

namespace {

template <class Op>
constexpr Entry<Op> Find() {
  if constexpr (requires(Op op, Pool pool, Planner planner) { Run(op, pool, planner); }) {
    return {Run};
  } else if constexpr (requires(Op op, Pool pool) { Run(op, pool); }) {
    return {[](const Op& op, const Pool& pool, const Planner& planner) {
      if (!planner.dry_run) Run(op, pool);
    }};
  } else {
    return {nullptr};
  }
}

}  // namespace

#define JAX_DEVOPS_FIND(Op, name) , Find<ops::Op>()
constinit const Table kTable{{JAX_DEVOPS_ISA_NAME} JAX_DEVOPS_FOR_EACH_OP(JAX_DEVOPS_FIND)};
#undef JAX_DEVOPS_FIND

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
