// The choice of NPU, and the per-thread state that a call on it needs.
#pragma once

#include <memory>
#include <string>

#include "ascend/cann/acl.h"
#include "ascend/cann/pool.h"

namespace jax_devops::ascend {

// Throws if there is none.
int DeviceCount();
// CANN's name for the chip, such as Ascend910B3.
std::string SocName();
// Whether it is the first 910, which lacks Inf, NaN and some kernels.
bool IsFirstSeries();

// The NPU that calls run on: JAX_DEVOPS_ASCEND_DEVICE at first use, or else 0.
int SelectedDevice();
void SelectDevice(int index);

// A stream with its memory, lent to one call at a time. Threads therefore never wait for each
// other.
struct Lane {
  explicit Lane(int index);
  ~Lane();

  int device;
  acl::Stream stream = nullptr;
  MemoryPool memory, pinned;
};

// Binds the calling thread to the selected device, and borrows a lane there.
class Lease {
 public:
  Lease();
  Lane& lane() const { return *lane_; }
  // Keeps the lane for the next call. A lane whose call failed is destroyed instead, since nothing
  // is known about the state of its stream.
  void Return();

 private:
  // Gives the thread back the context that it had, which may be another framework's.
  struct Binding {
    acl::Context previous = nullptr;
    ~Binding();
  };

  Binding binding_;
  std::unique_ptr<Lane> lane_;
};

}  // namespace jax_devops::ascend
