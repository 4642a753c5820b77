#include "ascend/cann/library.h"

#include <dlfcn.h>
#include <link.h>

#include "ascend/cann/search.h"
#include "core/error.h"

namespace jax_devops::ascend {
namespace {

#define JAX_DEVOPS_NAME(name, ...) "aclnn" #name,
constexpr std::string_view kOperatorNames[] = {JAX_DEVOPS_ACL_OPERATORS(JAX_DEVOPS_NAME)};
#undef JAX_DEVOPS_NAME

// In CANN's order. The others rely on the first being loaded, and the last is the unsplit one.
constexpr const char* kBuiltInLibraries[] = {
    "libopapi_math.so", "libopapi_nn.so",     "libopapi_cv.so", "libopapi_transformer.so",
    "libopapi_oam.so",  "libopapi_legacy.so", "libopapi.so"};

template <class Texts>
std::string Join(const Texts& texts, const char* separator) {
  std::string joined;
  for (const auto& text : texts) joined.append(joined.empty() ? "" : separator).append(text);
  return joined;
}

// As opposed to a file that is there, but is damaged or lacks a dependency.
bool IsAboutAbsentFile(const std::string& problem) {
  return problem.find(": cannot open shared object file") == problem.find(": ");
}

// dlsym also searches what a library depends on, which would let a custom one jump the order.
bool Defines(void* handle, void* symbol) {
  link_map *library = nullptr, *owner = nullptr;
  Dl_info info;
  return dlinfo(handle, RTLD_DI_LINKMAP, &library) == 0 &&
         dladdr1(symbol, &info, reinterpret_cast<void**>(&owner), RTLD_DL_LINKMAP) &&
         owner == library;
}

template <class Function>
void Resolve(void* handle, const std::string& path, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(handle, name));
  if (!function) throw std::runtime_error(Message(path, " lacks ", name, "; CANN is too old"));
}

[[noreturn]] void Fail(const acl::Functions& cann, const std::string& what) {
  const char* text = cann.aclGetRecentErrMsg();
  throw std::runtime_error(text && *text ? Message(what, ": ", text) : what);
}

std::string Failure(std::string_view function, acl::Status status) {
  return Message(function, " failed with CANN status ", status);
}

}  // namespace

// Libraries are never closed, and CANN is never finalized: others in the process may be using it.
const Cann& Cann::Get() {
  static const Cann* const cann = new Cann;
  return *cann;
}

Cann::Cann() {
  const auto missing = [&](const char* what) {
    return std::runtime_error(Message("CANN's ", what, " was not found (", Join(problems_, "; "),
                                      "); install CANN and source its set_env.sh, which sets "
                                      "ASCEND_HOME_PATH"));
  };
  Library library = Open(InstalledPaths({"libacl_rt.so", "libascendcl.so"}), RTLD_GLOBAL);
  if (!library.handle) throw missing("runtime");
  runtime_ = library.path;
#define JAX_DEVOPS_RESOLVE(name, ...) Resolve(library.handle, library.path, #name, name);
  JAX_DEVOPS_ACL_RUNTIME(JAX_DEVOPS_RESOLVE)
  problems_.clear();
  library = Open(InstalledPaths({"libnnopbase.so"}), RTLD_GLOBAL);
  if (!library.handle) throw missing("operator base library");
  JAX_DEVOPS_ACL_DESCRIPTORS(JAX_DEVOPS_RESOLVE)
#undef JAX_DEVOPS_RESOLVE

  std::vector<Library> built_in;
  for (const char* name : kBuiltInLibraries) {
    library = Open(InstalledPaths({name}), RTLD_GLOBAL);
    if (library.handle) built_in.push_back(library);
  }
  if (built_in.empty()) throw missing("operator package");
  // No version of CANN has all of those names.
  std::erase_if(problems_, IsAboutAbsentFile);

  const std::vector<std::string> custom = CustomPaths();
  // Custom libraries ask for the runtime by its old name, and have no run path to find it with.
  if (!custom.empty()) dlopen(InstalledPaths({"libascendcl.so"})[0].c_str(), RTLD_LAZY);
  for (const std::string& path : custom) {
    library = Open({path}, RTLD_LOCAL);
    if (library.handle) Adopt(library, /*custom=*/true);
  }
  for (const Library& each : built_in) Adopt(each, /*custom=*/false);

  const acl::Status status = aclInit(nullptr);
  if (status == acl::kAlreadyInitialized) {
    aclGetRecentErrMsg();
  } else if (status != acl::kSuccess) {
    Fail(*this, Failure("aclInit", status));
  }
}

Cann::Library Cann::Open(const std::vector<std::string>& paths, int scope) {
  for (const std::string& path : paths) {
    if (void* handle = dlopen(path.c_str(), RTLD_LAZY | scope)) return {path, handle};
    // The loader's message names only the dependency when that is what is missing.
    const std::string problem = dlerror();
    problems_.push_back(problem.starts_with(path) ? problem : path + ": " + problem);
  }
  return {"", nullptr};
}

void Cann::Adopt(const Library& library, bool custom) {
  searched_.push_back(library.path);
  for (std::string_view name : kOperatorNames) {
    void* first = dlsym(library.handle, Message(name, "GetWorkspaceSize").c_str());
    void* second = dlsym(library.handle, name.data());
    if (!first || !second) continue;
    if (custom && !(Defines(library.handle, first) && Defines(library.handle, second))) continue;
    operators_.emplace(name, Phases{first, reinterpret_cast<acl::SecondPhase*>(second)});
  }
}

Phases Cann::Find(std::string_view name) const {
  if (const auto found = operators_.find(name); found != operators_.end()) return found->second;
  throw std::runtime_error(Message(name, " is in none of ", Join(searched_, ", "),
                                   problems_.empty() ? "" : "; ", Join(problems_, "; ")));
}

Facts Cann::Describe() const {
  Facts facts = {{"runtime", runtime_}, {"operator_libraries", Join(searched_, ":")}};
  std::vector<std::string_view> missing;
  for (std::string_view name : kOperatorNames) {
    if (!operators_.contains(name)) missing.push_back(name);
  }
  if (!missing.empty()) facts["missing_operators"] = Join(missing, " ");
  if (!problems_.empty()) facts["load_errors"] = Join(problems_, "; ");
  return facts;
}

void Check(acl::Status status, std::string_view function) {
  if (status != acl::kSuccess) Fail(Cann::Get(), Failure(function, status));
}

void CheckNotNull(const void* result, std::string_view function) {
  if (!result) Fail(Cann::Get(), Message(function, " returned null"));
}

}  // namespace jax_devops::ascend
