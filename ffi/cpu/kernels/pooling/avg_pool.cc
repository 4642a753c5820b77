#include "cpu/kernels/pooling/pool.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

void Run(const ops::AvgPool& op, const Pool& pool, const Planner& planner) {
  const pooling::Problem problem{AsPlanes(op), op.x, op.y, nullptr, op.count_padding};
  pooling::RunProblem<pooling::kSum>(op.dtype, problem, pool, planner);
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
