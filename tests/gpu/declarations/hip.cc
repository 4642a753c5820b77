// Compiles only if our declarations agree with AMD's headers.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include "abi.h"
#include "gpu/runtime/hip_api.h"

namespace ours = jax_devops::gpu::hip;

JAX_DEVOPS_HIP_FUNCTIONS(CHECK_FUNCTION)
static_assert(Function<ours::GetErrorString>::Matches(&hipGetErrorString));
static_assert(ours::kSuccess == hipSuccess);
static_assert(ours::kStreamCaptureModeRelaxed == hipStreamCaptureModeRelaxed);

#define CHECK_FIELD(field)                                                                   \
  static_assert(offsetof(ours::Properties, field) == offsetof(hipDeviceProp_tR0600, field)); \
  static_assert(                                                                             \
      std::is_same_v<decltype(ours::Properties::field), decltype(hipDeviceProp_tR0600::field)>);
CHECK_FIELD(name)
CHECK_FIELD(sharedMemPerBlock)
CHECK_FIELD(warpSize)
CHECK_FIELD(multiProcessorCount)
CHECK_FIELD(gcnArchName)
