#include "cpu/kernels/pooling/pool.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

void Run(const ops::MaxPool& op, const Pool& pool, const Planner& planner) {
  pooling::RunProblem<pooling::kMax>(op.dtype, {AsPlanes(op), op.x, op.y}, pool, planner);
}

void Run(const ops::MaxPoolArgmax& op, const Pool& pool, const Planner& planner) {
  const pooling::Problem problem{AsPlanes(op), op.x, op.y, op.argmax};
  pooling::RunProblem<pooling::kArgmax>(op.dtype, problem, pool, planner);
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
