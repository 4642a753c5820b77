// Finds, loads and initializes CANN.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ascend/cann/acl.h"
#include "core/facts.h"

namespace jax_devops::ascend {

struct Phases {
  void* first = nullptr;
  acl::SecondPhase* second = nullptr;
};

class Cann : public acl::Functions {
 public:
  // Loads CANN on first use. Throws with the reason if it cannot, and tries again the next time.
  static const Cann& Get();

  // Throws if no library has the operator.
  Phases Find(std::string_view name) const;
  // Which libraries are in use, and which operators they lack.
  Facts Describe() const;

 private:
  struct Library {
    std::string path;
    void* handle;
  };

  Cann();
  Library Open(const std::vector<std::string>& paths, int scope);
  void Adopt(const Library& library, bool custom);

  std::string runtime_;
  std::vector<std::string> searched_;  // The operator libraries, first to last.
  std::vector<std::string> problems_;  // Why a library that was tried did not load.
  std::map<std::string_view, Phases> operators_;
};

// Throws with CANN's status and message unless `function` succeeded.
void Check(acl::Status status, std::string_view function);
// The same, for a function that reports failure by returning null.
void CheckNotNull(const void* result, std::string_view function);

}  // namespace jax_devops::ascend
