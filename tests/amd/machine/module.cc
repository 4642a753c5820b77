#include "machine/module.h"

#include <cstdio>
#include <memory>

#include "machine/symbols.h"
#include "machine/text.h"

namespace amd {

std::string ReadFile(const std::string& path) {
  const auto close = [](FILE* file) { std::fclose(file); };
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"));
  if (!file) Fail("cannot read ", path);
  std::string content;
  char block[1 << 16];
  while (size_t size = std::fread(block, 1, sizeof(block), file.get())) content.append(block, size);
  return content;
}

int Kernel::Directive(std::string_view key) const {
  const auto found = directives.find(key);
  return found == directives.end() ? 0 : ParseInteger(found->second);
}

Module::Module(const std::string& stem, std::string image)
    : path(stem + ".s"), image(std::move(image)), text_(ReadFile(path)) {
  std::string_view rest = text_;
  const char* function = nullptr;  // Where the latest function's body starts, and on which line.
  int function_line = 0;
  Kernel* kernel = nullptr;
  for (int number = 1; !rest.empty(); ++number) {
    std::string_view line = Trim(TakeUntil(rest, "\n"));
    if (!line.starts_with('.')) continue;
    if (TakePrefix(line, ".amdgcn_target")) {
      TakeUntil(line, "--");
      architecture.name = line.substr(0, line.find_first_of(":\""));
    } else if (line.starts_with(".type") && Contains(line, "@function")) {
      function = rest.data();
      function_line = number + 1;
    } else if (TakePrefix(line, ".amdhsa_kernel ")) {
      kernel = &kernels[line];
      kernel->module = this;
      kernel->name = line;
      kernel->body = {function, rest.data()};
      kernel->first_line = function_line;
    } else if (kernel && TakePrefix(line, ".amdhsa_")) {
      const std::string_view key = TakeUntil(line, " ");
      kernel->directives[key] = line;
    } else if (line == ".amdgpu_metadata") {
      ReadMetadata(rest);
      return;
    }
  }
}

// The compiler writes keys in alphabetical order, so a kernel's name follows all that is read here.
void Module::ReadMetadata(std::string_view yaml) {
  constexpr size_t kKernelIndent = 4;
  std::vector<Argument> arguments;
  Argument argument;
  unsigned max_workgroup_size = 0;
  while (!yaml.empty()) {
    std::string_view line = TakeUntil(yaml, "\n");
    const size_t indent = std::min(line.find('.'), line.size());
    line.remove_prefix(indent);
    const std::string_view key = TakeUntil(line, ":"), value = Trim(line);
    if (key == ".offset") argument.offset = ParseInteger(value);
    if (key == ".size") argument.size = ParseInteger(value);
    if (key == ".value_kind") arguments.push_back({value, argument.offset, argument.size});
    if (key == ".max_flat_workgroup_size") max_workgroup_size = ParseInteger(value);
    if (key == ".name" && indent == kKernelIndent) {
      Kernel& kernel = kernels.at(value);
      kernel.arguments = std::exchange(arguments, {});
      kernel.max_workgroup_size = max_workgroup_size;
    }
  }
}

u64 Module::Address(std::string_view symbol) const {
  const std::optional<Symbol> found = FindSymbol(image, symbol);
  if (!found || !found->data) Fail("unknown symbol ", symbol);
  return reinterpret_cast<u64>(found->data);
}

}  // namespace amd
