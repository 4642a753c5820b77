#include "xla/abstract_call.h"

#include "core/error.h"
#include "core/stream.h"
#include "xla/targets.h"

namespace jax_devops::xla {
namespace {

// Made-up addresses that are aligned as XLA's are, and that keep results and operands apart.
constexpr uintptr_t kOperandAddress = 4096, kResultAddress = uintptr_t{1} << 62;

Dtype DtypeNamed(const std::string& name) {
  for (int code = 0; code <= static_cast<int>(Dtype::kC128); ++code) {
    if (name == NameOf(static_cast<Dtype>(code))) return static_cast<Dtype>(code);
  }
  throw InvalidArgument(Message("the dtype ", name, " is not supported"));
}

std::vector<Buffer> BuffersOf(const AbstractCall::Types& types, uintptr_t address) {
  std::vector<Buffer> buffers;
  for (const auto& [dtype, shape] : types) {
    buffers.push_back(
        {DtypeNamed(dtype), Shape(shape.data(), shape.size()), reinterpret_cast<void*>(address)});
  }
  return buffers;
}

const Target& Find(const std::string& backend, const std::string& op) {
  static const std::vector<Target> targets = Targets();
  for (const Target& target : targets) {
    if (target.backend == backend && target.op == op) return target;
  }
  throw InvalidArgument(Message("back end ", backend, " has no kernel for ", op));
}

}  // namespace

AbstractCall::AbstractCall(const std::string& backend, const std::string& op, Types operands,
                           Types results, Attributes attributes, std::optional<int> device)
    : operands_(std::move(operands)),
      results_(std::move(results)),
      attributes_(std::move(attributes)) {
  Require(device.value_or(0) >= 0, "a device's ordinal may not be negative");
  call_.operands = BuffersOf(operands_, kOperandAddress);
  call_.results = BuffersOf(results_, kResultAddress);
  for (const auto& [name, value] : attributes_) {
    Attribute& attribute = call_.attributes.emplace_back(Attribute{name, false});
    std::visit([&](const auto& held) { attribute.value = held; }, value);
  }
  plan_ = PlanOf(call_);
  planned_ = Find(backend, op).bind(call_, device.value_or(kNoDevice));
}

}  // namespace jax_devops::xla
