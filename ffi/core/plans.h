// Lists, sizes and forces plans, for any back end. See planner.h for the kernels' side.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/call.h"
#include "core/planner.h"

namespace jax_devops {

// The one plan of an op that has no choice to make.
inline constexpr const char* kOnlyPlan = "default";

// The optional attribute that forces a plan, or "".
inline std::string_view PlanOf(Call& call) { return call.Text("plan", ""); }

// Hands one call to its kernel, with this planner and that many bytes of workspace.
using PlannedCall = std::function<void(const Planner& planner, int64_t workspace_bytes)>;

struct PlanInfo {
  std::string name;
  int64_t workspace_bytes;
  bool is_default;
};

// Every path that can run the call, with splits in powers of two, and the default. If the parts of
// a call differ in their default, it is named by theirs joined with '+'.
std::vector<PlanInfo> ListPlans(const PlannedCall& call);

// What the plan needs. For one that is unknown, or cannot run the call, what the default may use.
int64_t WorkspaceBytes(const PlannedCall& call, std::string_view plan);

// Runs the plan if it is known and can run the call in that workspace, or else the default.
void RunPlan(const char* op, const PlannedCall& call, std::string_view plan,
             int64_t workspace_bytes);

// Between these two, RunPlan notes (op, name of the plan that ran) for the calls of all threads.
void StartPlanTrace();
std::vector<std::pair<std::string, std::string>> StopPlanTrace();

}  // namespace jax_devops
