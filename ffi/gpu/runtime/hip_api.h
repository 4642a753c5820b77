// The part of HIP's ABI that we use, which is the same from ROCm 6 on. Enums are ints, and handles
// are void pointers. A test compares all this with AMD's headers.
#pragma once

#include <cstddef>

// X(name, parameters...); each returns a hipError_t.
#define JAX_DEVOPS_HIP_FUNCTIONS(X)                                                           \
  X(hipRuntimeGetVersion, int*)                                                               \
  X(hipGetDeviceCount, int*)                                                                  \
  X(hipGetDevice, int*)                                                                       \
  X(hipSetDevice, int)                                                                        \
  X(hipGetDevicePropertiesR0600, ::jax_devops::gpu::hip::Properties*, int)                    \
  X(hipThreadExchangeStreamCaptureMode, int*)                                                 \
  X(hipModuleLoadData, void**, const void*)                                                   \
  X(hipModuleGetFunction, void**, void*, const char*)                                         \
  X(hipModuleLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, void*, void**, void**)

namespace jax_devops::gpu::hip {

inline constexpr int kSuccess = 0;
inline constexpr int kStreamCaptureModeRelaxed = 2;

using GetErrorString = const char*(int);

// hipDeviceProp_tR0600, with the fields that we do not read as padding.
struct Properties {
  char name[256];
  char unread0[40];
  size_t sharedMemPerBlock;
  char unread1[4];
  int warpSize;
  char unread2[76];
  int multiProcessorCount;
  char unread3[768];
  char gcnArchName[256];
  char unread4[56];
};

}  // namespace jax_devops::gpu::hip
