// Compiles only if our declarations agree with NVIDIA's header.
#include <cuda.h>

#include <string_view>

#include "abi.h"
#include "gpu/runtime/cuda_api.h"

namespace ours = jax_devops::gpu::cuda;

JAX_DEVOPS_CUDA_FUNCTIONS(CHECK_FUNCTION)

// The header renames a function whose ABI has changed, while we look up the name as written.
#define EXPANDED(name) #name
#define CHECK_SYMBOL(name, ...) static_assert(std::string_view(#name) == EXPANDED(name), #name);
JAX_DEVOPS_CUDA_FUNCTIONS(CHECK_SYMBOL)

static_assert(ours::kSuccess == CUDA_SUCCESS);
static_assert(ours::kStreamCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(ours::kFunctionMaxDynamicSharedBytes ==
              CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(ours::kDeviceWarpSize == CU_DEVICE_ATTRIBUTE_WARP_SIZE);
static_assert(ours::kDeviceMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(ours::kDeviceComputeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(ours::kDeviceComputeCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(ours::kDeviceMaxSharedPerBlockOptIn ==
              CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
