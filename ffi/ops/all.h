// Every op as a plain, checked struct. The comment on each gives its FFI signature, which never
// changes once released. A back end is only called if some result has an element.
#pragma once

#include "ops/attention.h"
#include "ops/batch_norm.h"
#include "ops/border.h"
#include "ops/concat.h"
#include "ops/conv.h"
#include "ops/cross.h"
#include "ops/elementwise.h"
#include "ops/gemm.h"
#include "ops/im2col.h"
#include "ops/softmax.h"

// X(struct, name in the target)
// clang-format off
#define JAX_DEVOPS_FOR_EACH_OP(X) \
  X(Relu, relu) \
  X(LeakyRelu, leaky_relu) \
  X(Celu, celu) \
  X(Round, round) \
  X(Cast, cast) \
  X(Softmax, softmax) \
  X(SoftmaxGrad, softmax_grad) \
  X(Cross, cross) \
  X(Concat, concat) \
  X(BatchNorm, batch_norm) \
  X(Gemm, gemm) \
  X(Conv, conv) \
  X(ConvInputGrad, conv_input_grad) \
  X(ConvWeightGrad, conv_weight_grad) \
  X(Attention, attention) \
  X(AttentionGrad, attention_grad) \
  X(Im2col, im2col) \
  X(Col2im, col2im) \
  X(BorderSample, border_sample) \
  X(BorderSampleGrad, border_sample_grad) \
  X(BorderAlign, border_align) \
  X(BorderAlignGrad, border_align_grad)
// clang-format on
