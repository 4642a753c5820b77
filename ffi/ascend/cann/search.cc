#include "ascend/cann/search.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string_view>

namespace jax_devops::ascend {
namespace {

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// The parts that are not blank, without the space around them.
std::vector<std::string> Split(const std::string& text, char separator) {
  constexpr const char* kSpace = " \t\r";
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    const size_t first = part.find_first_not_of(kSpace);
    if (first == std::string::npos) continue;
    parts.push_back(part.substr(first, part.find_last_not_of(kSpace) + 1 - first));
  }
  return parts;
}

std::vector<std::string> VendorFolders() {
  std::vector<std::string> folders = Split(Variable("ASCEND_CUSTOM_OPP_PATH"), ':');
  const std::string opp = Variable("ASCEND_OPP_PATH");
  if (opp.empty()) return folders;
  constexpr std::string_view kKey = "load_priority=";
  std::ifstream config(opp + "/vendors/config.ini");
  for (std::string line; std::getline(config, line);) {
    if (!line.starts_with(kKey)) continue;
    for (const std::string& name : Split(line.substr(kKey.size()), ',')) {
      folders.push_back(opp + "/vendors/" + name);
    }
  }
  return folders;
}

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

}  // namespace

std::vector<std::string> InstalledPaths(const std::vector<std::string>& names) {
  const std::string home = Variable("ASCEND_HOME_PATH"), folder = home + "/lib64/";
  // With an installation at hand, the loader's path could only mix in another version.
  if (home.empty() || !Exists(folder)) return names;
  std::vector<std::string> paths;
  for (const std::string& name : names) paths.push_back(folder + name);
  return paths;
}

std::vector<std::string> CustomPaths() {
  std::vector<std::string> paths;
  for (const std::string& folder : VendorFolders()) {
    const std::string path = folder + "/op_api/lib/libcust_opapi.so";
    if (Exists(path)) paths.push_back(path);
  }
  return paths;
}

}  // namespace jax_devops::ascend
