#include <stdexcept>

#include "gpu/runtime/cuda_api.h"
#include "gpu/runtime/driver.h"

namespace jax_devops::gpu {
namespace {

#define JAX_DEVOPS_CALL(name, ...) Check(name(__VA_ARGS__), #name)

class Cuda final : public Driver {
 public:
  Cuda() {
#define JAX_DEVOPS_BIND(name, ...) library_.Bind(name, #name);
    JAX_DEVOPS_CUDA_FUNCTIONS(JAX_DEVOPS_BIND)
    JAX_DEVOPS_CALL(cuInit, 0);
  }

  std::string Path() const override { return library_.path(); }

  int Version() const override {
    int version = 0;
    JAX_DEVOPS_CALL(cuDriverGetVersion, &version);
    return version;
  }

  int DeviceCount() const override {
    int count = 0;
    JAX_DEVOPS_CALL(cuDeviceGetCount, &count);
    return count;
  }

  Device Properties(int ordinal) const override {
    int device = 0;
    JAX_DEVOPS_CALL(cuDeviceGet, &device, ordinal);
    char name[256] = {};
    JAX_DEVOPS_CALL(cuDeviceGetName, name, sizeof(name) - 1, device);
    const auto attribute = [&](int which) {
      int value = 0;
      JAX_DEVOPS_CALL(cuDeviceGetAttribute, &value, which, device);
      return value;
    };
    const int capability = attribute(cuda::kDeviceComputeCapabilityMajor) * 10 +
                           attribute(cuda::kDeviceComputeCapabilityMinor);
    return {.name = name,
            .architecture = "sm_" + std::to_string(capability),
            .family = Family::kNvidia,
            .wave_size = attribute(cuda::kDeviceWarpSize),
            .compute_units = attribute(cuda::kDeviceMultiprocessorCount),
            .shared_bytes = attribute(cuda::kDeviceMaxSharedPerBlockOptIn)};
  }

  void* LoadModule(const Stream& stream, const void* image) const override {
    void* module = nullptr;
    Loading(stream, [&] {
      JAX_DEVOPS_CALL(cuModuleLoadData, &module, image);
      // CUDA puts off loading a kernel until it is first asked for.
      constexpr std::string_view kEntry = ".entry ";
      const std::string_view ptx = static_cast<const char*>(image);
      for (size_t at = 0; (at = ptx.find(kEntry, at)) != ptx.npos;) {
        at += kEntry.size();
        const std::string name(ptx.substr(at, ptx.find('(', at) - at));
        void* kernel = nullptr;
        JAX_DEVOPS_CALL(cuModuleGetFunction, &kernel, module, name.c_str());
      }
    });
    return module;
  }

  void* FindKernel(const Stream& stream, void* module, const char* name) const override {
    void* kernel = nullptr;
    Loading(stream, [&] { JAX_DEVOPS_CALL(cuModuleGetFunction, &kernel, module, name); });
    return kernel;
  }

  void AllowShared(const Stream& stream, void* kernel, int bytes) const override {
    Loading(stream, [&] {
      JAX_DEVOPS_CALL(cuFuncSetAttribute, kernel, cuda::kFunctionMaxDynamicSharedBytes, bytes);
    });
  }

  void Launch(const Stream& stream, void* kernel, LaunchShape shape, void* params) const override {
    InContext(stream, [&] {
      JAX_DEVOPS_CALL(cuLaunchKernel, kernel, shape.blocks, 1, 1, shape.threads, 1, 1,
                      shape.shared_bytes, stream.handle, &params, nullptr);
    });
  }

 private:
  void Check(int status, const char* function) const {
    if (status == cuda::kSuccess) return;
    const char* text = nullptr;
    if (cuGetErrorString(status, &text) != cuda::kSuccess) text = "unknown error";
    throw std::runtime_error(std::string(function) + " failed: " + text + " (CUDA error " +
                             std::to_string(status) + ")");
  }

  // XLA does not promise that the stream's context is current on the thread that calls us.
  template <class Work>
  void InContext(const Stream& stream, Work work) const {
    void* context = nullptr;
    JAX_DEVOPS_CALL(cuStreamGetCtx, stream.handle, &context);
    JAX_DEVOPS_CALL(cuCtxPushCurrent_v2, context);
    Finally(work, [&] { JAX_DEVOPS_CALL(cuCtxPopCurrent_v2, &context); });
  }

  // Loading allocates, which a thread that is capturing a stream may only do in relaxed mode.
  template <class Work>
  void Loading(const Stream& stream, Work work) const {
    InContext(stream, [&] {
      int mode = cuda::kStreamCaptureModeRelaxed;
      const auto exchange = [&] { JAX_DEVOPS_CALL(cuThreadExchangeStreamCaptureMode, &mode); };
      exchange();
      Finally(work, exchange);
    });
  }

  Library library_{{"libcuda.so.1"}, "the CUDA driver (libcuda) is not loaded"};
#define JAX_DEVOPS_MEMBER(name, ...) int (*name)(__VA_ARGS__);
  JAX_DEVOPS_CUDA_FUNCTIONS(JAX_DEVOPS_MEMBER)
};

}  // namespace

const Driver& CudaDriver() {
  static const Cuda* const driver = new Cuda;
  return *driver;
}

}  // namespace jax_devops::gpu
