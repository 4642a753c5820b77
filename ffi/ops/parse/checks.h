// Checks that several ops share. Each throws InvalidArgument.
#pragma once

#include <initializer_list>

#include "core/call.h"
#include "core/error.h"
#include "ops/activation.h"
#include "ops/window.h"

namespace jax_devops::ops {

// `accepted` describes the dtypes for which `holds` is true.
void RequireKind(const Buffer& buffer, bool holds, const char* accepted);
void RequireFloat(const Buffer& buffer);
void RequireDtype(const Buffer& buffer, Dtype dtype);
void RequireShape(const Buffer& buffer, Shape shape);
void RequireLike(const Buffer& buffer, const Buffer& model);
void RequireLast(const Buffer& buffer, std::initializer_list<int64_t> sizes);

// The stride of an axis that must have size `size`, or size 1 to broadcast with a stride of 0.
int64_t BroadcastStride(const Buffer& buffer, int axis, int64_t size);

Activation ParseActivation(Call& call);
Window ParseWindow(Call& call, int64_t height, int64_t width, int64_t kernel_h, int64_t kernel_w);

}  // namespace jax_devops::ops
