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

// How many spatial axes the call's window has: as many as its attribute `stride` has values.
int WindowRank(const Call& call);
// `image` and `kernel` hold a size for each spatial axis.
Window ParseWindow(Call& call, Shape image, Shape kernel);
// The sizes of the `rank` spatial axes that end `images`, or that come before its channels.
Shape SpatialSizes(const Buffer& images, int rank, bool channels_last);
// Checks that `y` ends in [images, channels, outputs...], or [images, outputs..., channels].
void RequireOutputs(const Buffer& y, int64_t images, int64_t channels, const Window& window,
                    bool channels_last);

}  // namespace jax_devops::ops
