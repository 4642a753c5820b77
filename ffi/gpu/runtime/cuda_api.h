// The part of the CUDA driver's ABI that we use. Enums are ints, and handles are void pointers.
// A test compares all this with NVIDIA's cuda.h.
#pragma once

// X(name, parameters...); each returns a CUresult.
#define JAX_DEVOPS_CUDA_FUNCTIONS(X)                                                             \
  X(cuInit, unsigned)                                                                            \
  X(cuGetErrorString, int, const char**)                                                         \
  X(cuDriverGetVersion, int*)                                                                    \
  X(cuDeviceGetCount, int*)                                                                      \
  X(cuDeviceGet, int*, int)                                                                      \
  X(cuDeviceGetName, char*, int, int)                                                            \
  X(cuDeviceGetAttribute, int*, int, int)                                                        \
  X(cuStreamGetCtx, void*, void**)                                                               \
  X(cuCtxPushCurrent_v2, void*)                                                                  \
  X(cuCtxPopCurrent_v2, void**)                                                                  \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                     \
  X(cuModuleLoadData, void**, const void*)                                                       \
  X(cuModuleGetFunction, void**, void*, const char*)                                             \
  X(cuFuncSetAttribute, void*, int, int)                                                         \
  X(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void*, void**, void**)

namespace jax_devops::gpu::cuda {

inline constexpr int kSuccess = 0;
inline constexpr int kStreamCaptureModeRelaxed = 2;
inline constexpr int kFunctionMaxDynamicSharedBytes = 8;
inline constexpr int kDeviceWarpSize = 10;
inline constexpr int kDeviceMultiprocessorCount = 16;
inline constexpr int kDeviceComputeCapabilityMajor = 75;
inline constexpr int kDeviceComputeCapabilityMinor = 76;
inline constexpr int kDeviceMaxSharedPerBlockOptIn = 97;

}  // namespace jax_devops::gpu::cuda
