// Everything in this folder is compiled once per instruction set, inside the namespace
// JAX_DEVOPS_ISA. An op has a CPU target if it has an overload of Run.
#pragma once

#include "core/pool.h"
#include "ops/all.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {

template <class Op>
void Run(const Op&, const Pool&) = delete;

// Products.
void Run(const ops::Gemm& op, const Pool& pool);
void Run(const ops::Conv& op, const Pool& pool);
void Run(const ops::ConvInputGrad& op, const Pool& pool);
void Run(const ops::ConvWeightGrad& op, const Pool& pool);

// Attention.
void Run(const ops::Attention& op, const Pool& pool);
void Run(const ops::AttentionGrad& op, const Pool& pool);

// Ops that memory bandwidth bounds.
void Run(const ops::Relu& op, const Pool& pool);
void Run(const ops::LeakyRelu& op, const Pool& pool);
void Run(const ops::Celu& op, const Pool& pool);
void Run(const ops::Round& op, const Pool& pool);
void Run(const ops::Cast& op, const Pool& pool);
void Run(const ops::Softmax& op, const Pool& pool);
void Run(const ops::SoftmaxGrad& op, const Pool& pool);
void Run(const ops::Cross& op, const Pool& pool);
void Run(const ops::Concat& op, const Pool& pool);
void Run(const ops::BatchNorm& op, const Pool& pool);
void Run(const ops::Im2col& op, const Pool& pool);
void Run(const ops::Col2im& op, const Pool& pool);
void Run(const ops::BorderSample& op, const Pool& pool);
void Run(const ops::BorderSampleGrad& op, const Pool& pool);
void Run(const ops::BorderAlign& op, const Pool& pool);
void Run(const ops::BorderAlignGrad& op, const Pool& pool);

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
