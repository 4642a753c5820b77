#include "cpu/dispatch.h"

#include <atomic>

#include "core/error.h"

namespace jax_devops::cpu {
namespace {

constexpr Table kNoKernels{};

std::vector<const Table*> SupportedTables() {
  std::vector<const Table*> tables;
#if defined(__x86_64__)
  __builtin_cpu_init();
  [[maybe_unused]] const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
#ifdef JAX_DEVOPS_BUILT_avx512
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    tables.push_back(&avx512::kTable);
  }
#endif
#ifdef JAX_DEVOPS_BUILT_avx2
  if (has_avx2) tables.push_back(&avx2::kTable);
#endif
#ifdef JAX_DEVOPS_BUILT_baseline
  tables.push_back(&baseline::kTable);
#endif
  return tables;
}

std::atomic<const Table*>& Selection() {
  static std::atomic<const Table*> table =
      SupportedTables().empty() ? &kNoKernels : SupportedTables().front();
  return table;
}

}  // namespace

std::vector<std::string> SupportedIsas() {
  std::vector<std::string> names;
  for (const Table* table : SupportedTables()) names.emplace_back(table->name);
  return names;
}

std::string SelectedIsa() { return SelectedTable().name ? SelectedTable().name : ""; }

void SelectIsa(const std::string& name) {
  for (const Table* table : SupportedTables()) {
    if (table->name == name) return Selection().store(table);
  }
  throw InvalidArgument("this CPU and build do not support the instruction set " + name);
}

const Table& SelectedTable() { return *Selection().load(); }

}  // namespace jax_devops::cpu
