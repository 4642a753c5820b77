#pragma once

#include "core/planner.h"

namespace jax_devops {

// Offers a path ahead of a call's other choices, and returns whether to take it in their place. A
// dry run that lists plans is always sent on, so that it meets the others too.
bool TakesShortcut(const Planner& planner, const char* path, bool can_run, bool preferred);

}  // namespace jax_devops
