// A plan is one way to run a call: a path, and the most parts into which a long sum is split. Its
// name is the path's, such as "large", or with splits "large_split4".
//
// A kernel passes its choice through Planner::Choose. A dry run of that same code lists the plans
// and sizes their workspace, so neither can disagree with what runs.
//
// CPU kernels include this, so it has no function that the linker could share among them.
#pragma once

#include <stdint.h>

namespace jax_devops {

struct Path {
  const char* name;     // Users store it, so it keeps its meaning.
  int64_t most_splits;  // 0 if the path cannot run the call, and 1 if it cannot split.
};

struct Plan {
  int path;  // An index into the paths that were offered.
  int64_t splits = 1;
};

struct PlanLog;

// As it stands, one that leaves every choice to the kernel.
struct Planner {
  const char* forced_path = nullptr;
  int64_t forced_splits = 1;
  // If set, a kernel makes its choices and stops there. It may touch no buffer.
  bool dry_run = false;
  PlanLog* log = nullptr;

  // Returns the forced plan if there is one and it can run, or else `preferred`. A call may choose
  // several times, from any thread; a plan is forced only if a dry run found it fit for them all.
  template <int N>
  [[gnu::always_inline]] Plan Choose(const Path (&paths)[N], Plan preferred) const {
    return forced_path || log ? Choose(paths, N, preferred) : preferred;
  }
  Plan Choose(const Path* paths, int count, Plan preferred) const;

  bool Forces(const char* path) const;

  // Notes that the plan needs the first `bytes` of the workspace.
  void Reserve(int64_t bytes) const;
  // Notes how much more lets the default split as it likes, whichever GPU it comes to run on.
  void BudgetSplits(int64_t bytes) const;
};

}  // namespace jax_devops
