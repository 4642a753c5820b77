#include <exception>

#include "ascend/cann/device.h"
#include "ascend/cann/library.h"
#include "ascend/kernels.h"

namespace jax_devops::ascend {

Facts Describe() {
  Facts facts;
  try {
    facts = Cann::Get().Describe();
    facts["devices"] = std::to_string(DeviceCount());
    facts["device"] = std::to_string(SelectedDevice());
    facts["soc"] = SocName();
  } catch (const std::exception& error) {
    facts["unavailable"] = error.what();
  }
  return facts;
}

}  // namespace jax_devops::ascend
