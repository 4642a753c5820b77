// The GPU back ends' entry points. An op has HIP and CUDA targets if it has an overload of Run.
#pragma once

#include "core/facts.h"
#include "core/stream.h"
#include "ops/all.h"

namespace jax_devops::gpu {

template <class Op>
void Run(const Op&, const Stream&) = delete;

// Ops that memory bandwidth bounds.
void Run(const ops::Relu& op, const Stream& stream);
void Run(const ops::LeakyRelu& op, const Stream& stream);
void Run(const ops::Celu& op, const Stream& stream);
void Run(const ops::Round& op, const Stream& stream);
void Run(const ops::Cast& op, const Stream& stream);
void Run(const ops::Softmax& op, const Stream& stream);
void Run(const ops::SoftmaxGrad& op, const Stream& stream);
void Run(const ops::Cross& op, const Stream& stream);
void Run(const ops::Concat& op, const Stream& stream);
void Run(const ops::BatchNorm& op, const Stream& stream);
void Run(const ops::Im2col& op, const Stream& stream);
void Run(const ops::Col2im& op, const Stream& stream);
void Run(const ops::BorderSample& op, const Stream& stream);
void Run(const ops::BorderSampleGrad& op, const Stream& stream);
void Run(const ops::BorderAlign& op, const Stream& stream);
void Run(const ops::BorderAlignGrad& op, const Stream& stream);

// Matrix products and convolutions.
void Run(const ops::Gemm& op, const Stream& stream);
void Run(const ops::Conv& op, const Stream& stream);
void Run(const ops::ConvInputGrad& op, const Stream& stream);
void Run(const ops::ConvWeightGrad& op, const Stream& stream);

// Attention.
void Run(const ops::Attention& op, const Stream& stream);
void Run(const ops::AttentionGrad& op, const Stream& stream);

// The keys are "built_for" and, as far as they are known, "library", "version", "error" and for
// each ordinal N "device N", "device N architecture" and "device N code", which is "" if none runs
// there.
Facts Describe(Vendor vendor);

}  // namespace jax_devops::gpu
