// One interface over the HIP runtime and the CUDA driver, neither of which is linked.
#pragma once

#include <initializer_list>
#include <string>

#include "gpu/runtime/device.h"

namespace jax_devops::gpu {

// Every method throws with the vendor's message on failure. Modules and kernels are the vendor's
// handles; they belong to the device of the stream that loaded them, and are never unloaded.
class Driver {
 public:
  virtual ~Driver() = default;
  virtual std::string Path() const = 0;
  virtual int Version() const = 0;
  virtual int DeviceCount() const = 0;
  virtual Device Properties(int ordinal) const = 0;
  virtual void* LoadModule(const Stream& stream, const void* image) const = 0;
  virtual void* FindKernel(const Stream& stream, void* module, const char* name) const = 0;
  // Lets launches of `kernel` ask for this much dynamic shared memory.
  virtual void AllowShared(const Stream& stream, void* kernel, int bytes) const = 0;
  virtual void Launch(const Stream& stream, void* kernel, LaunchShape shape,
                      void* params) const = 0;
};

// These throw if the library is missing, and look again on the next call.
const Driver& HipDriver();
const Driver& CudaDriver();

// Runs `restore` after `work`, even if that throws. Unlike a destructor, it may fail in turn; the
// first failure is the one reported.
template <class Work, class Restore>
void Finally(Work work, Restore restore) {
  try {
    work();
  } catch (...) {
    try {
      restore();
    } catch (...) {
    }
    throw;
  }
  restore();
}

// A vendor's shared library, which stays loaded.
class Library {
 public:
  // Borrows one of `names` that the process has loaded, or throws `if_missing`.
  Library(std::initializer_list<const char*> names, const char* if_missing);

  const std::string& path() const { return path_; }

  template <class Function>
  void Bind(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(Find(name));
  }

 private:
  void* Find(const char* name) const;

  void* handle_ = nullptr;
  std::string path_;
};

}  // namespace jax_devops::gpu
