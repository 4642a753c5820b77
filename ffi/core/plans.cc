#include "core/plans.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <mutex>
#include <utility>

#include "core/shortcut.h"

namespace jax_devops {

// What a kernel told its planner.
struct PlanLog {
  std::mutex mutex;
  std::vector<std::string_view> paths;
  std::vector<std::pair<std::string_view, int64_t>> chosen;
  bool refused = false;
  bool settled = false;  // A shortcut was chosen, so later choices only list their paths.
  int64_t reserved = 0, split_budget = 0;
};

namespace {

constexpr std::string_view kSplit = "_split";
// More than any plan needs, and far from an overflow.
constexpr int64_t kAmpleWorkspace = int64_t{1} << 60;

struct NamedPlan {
  std::string path;  // Empty for the default.
  int64_t splits = 1;
};

std::string NameOf(std::string_view path, int64_t splits) {
  return std::string(path) + (splits > 1 ? std::string(kSplit) + std::to_string(splits) : "");
}

NamedPlan ParseName(std::string_view name) {
  if (const size_t at = name.rfind(kSplit); at != name.npos) {
    int64_t splits = 0;
    const char* end = name.data() + name.size();
    const bool whole = std::from_chars(name.data() + at + kSplit.size(), end, splits).ptr == end;
    if (whole && splits > 1) return {std::string(name.substr(0, at)), splits};
  }
  return {std::string(name)};
}

std::string NameOfChoices(PlanLog& log) {
  std::ranges::sort(log.chosen);
  std::string name;
  for (const auto& [path, splits] : log.chosen) {
    if (!name.empty()) name += '+';
    name += NameOf(path, splits);
  }
  return name.empty() ? kOnlyPlan : name;
}

Planner Forcing(const NamedPlan& plan) {
  return {plan.path.empty() ? nullptr : plan.path.c_str(), plan.splits};
}

// Returns whether a plan was forced, and took every choice.
bool DryRun(const PlannedCall& call, const NamedPlan& plan, int64_t workspace_bytes, PlanLog& log) {
  Planner planner = Forcing(plan);
  planner.dry_run = true;
  planner.log = &log;
  call(planner, workspace_bytes);
  return planner.forced_path && !log.refused && !log.chosen.empty();
}

template <class T>
void AddOnce(std::vector<T>& items, const T& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

struct Trace {
  std::atomic<bool> on = false;
  std::mutex mutex;
  std::vector<std::pair<std::string, std::string>> calls;
};

// Never destroyed: XLA's threads may still run calls while the process exits.
Trace& trace = *new Trace;

}  // namespace

Plan Planner::Choose(const Path* paths, int count, Plan preferred) const {
  const Path* found = std::find_if(paths, paths + count, [&](const Path& path) {
    return forced_splits <= path.most_splits && Forces(path.name);
  });
  const bool forced = found != paths + count;
  const Plan plan = forced ? Plan{static_cast<int>(found - paths), forced_splits} : preferred;
  if (log) {
    const std::lock_guard lock(log->mutex);
    for (int i = 0; i < count && !forced_path; ++i) AddOnce(log->paths, {paths[i].name});
    if (!log->settled) AddOnce(log->chosen, {paths[plan.path].name, plan.splits});
    log->refused |= !forced;
  }
  return plan;
}

bool TakesShortcut(const Planner& planner, const char* path, bool can_run, bool preferred) {
  const bool forced = planner.Forces(path) && planner.forced_splits == 1;
  const bool taken = can_run && (planner.forced_path ? forced : preferred);
  PlanLog* log = planner.log;
  if (!log) return taken;
  const std::lock_guard lock(log->mutex);
  if (!planner.forced_path) AddOnce(log->paths, {path});
  if (taken && !std::exchange(log->settled, true)) AddOnce(log->chosen, {path, 1});
  return taken && (forced || !planner.dry_run);
}

bool Planner::Forces(const char* path) const {
  return forced_path && std::string_view(forced_path) == path;
}

void Planner::Reserve(int64_t bytes) const {
  if (dry_run) log->reserved = std::max(log->reserved, bytes);
}

void Planner::BudgetSplits(int64_t bytes) const {
  if (dry_run) log->split_budget = std::max(log->split_budget, bytes);
}

std::vector<PlanInfo> ListPlans(const PlannedCall& call) {
  PlanLog unforced;
  DryRun(call, {}, WorkspaceBytes(call, ""), unforced);
  const std::string default_name = NameOfChoices(unforced);
  std::vector<PlanInfo> plans{{default_name, WorkspaceBytes(call, default_name), true}};
  for (const std::string_view path : unforced.paths) {
    for (int64_t splits = 1;; splits *= 2) {
      PlanLog log;
      if (!DryRun(call, {std::string(path), splits}, kAmpleWorkspace, log)) break;
      const std::string name = NameOf(path, splits);
      if (name != default_name) plans.push_back({name, log.reserved, false});
    }
  }
  return plans;
}

int64_t WorkspaceBytes(const PlannedCall& call, std::string_view plan) {
  PlanLog forced, unforced;
  if (!plan.empty() && DryRun(call, ParseName(plan), kAmpleWorkspace, forced)) {
    return forced.reserved;
  }
  DryRun(call, {}, kAmpleWorkspace, unforced);
  return unforced.reserved + unforced.split_budget;
}

void RunPlan(const char* op, const PlannedCall& call, std::string_view name,
             int64_t workspace_bytes) {
  const bool traced = trace.on.load(std::memory_order_relaxed);
  if (name.empty() && !traced) return call({}, workspace_bytes);
  const NamedPlan plan = ParseName(name);
  PlanLog trial, ran;
  Planner planner;
  if (!name.empty() && DryRun(call, plan, workspace_bytes, trial)) planner = Forcing(plan);
  if (traced) planner.log = &ran;
  call(planner, workspace_bytes);
  if (!traced) return;
  const std::lock_guard lock(trace.mutex);
  trace.calls.emplace_back(op, NameOfChoices(ran));
}

void StartPlanTrace() {
  const std::lock_guard lock(trace.mutex);
  trace.calls.clear();
  trace.on = true;
}

std::vector<std::pair<std::string, std::string>> StopPlanTrace() {
  const std::lock_guard lock(trace.mutex);
  trace.on = false;
  return std::exchange(trace.calls, {});
}

}  // namespace jax_devops
