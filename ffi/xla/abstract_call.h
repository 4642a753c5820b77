#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/plans.h"

namespace jax_devops::xla {

// A call of a target as lowering knows it, by its types alone.
class AbstractCall {
 public:
  // Each is NumPy's name of a dtype, and a shape.
  using Types = std::vector<std::pair<std::string, std::vector<int64_t>>>;
  using Attributes =
      std::map<std::string, std::variant<bool, int64_t, double, std::string, std::vector<int64_t>>>;

  // `results` leaves out the workspace, and `device` is a GPU's ordinal. Throws InvalidArgument if
  // the target would refuse the call.
  AbstractCall(const std::string& backend, const std::string& op, Types operands, Types results,
               Attributes attributes, std::optional<int> device);
  AbstractCall(const AbstractCall&) = delete;

  std::vector<PlanInfo> Plans() const { return ListPlans(planned_); }
  int64_t Workspace() const { return WorkspaceBytes(planned_, plan_); }

 private:
  const Types operands_, results_;
  const Attributes attributes_;
  Call call_;  // Points into the three above.
  std::string_view plan_;
  PlannedCall planned_;
};

}  // namespace jax_devops::xla
