// Turns a kernel's text into a list of actions.
#include "isa/table.h"
#include "machine/module.h"
#include "machine/text.h"

namespace amd {

const std::vector<Instruction>& Kernel::program() const {
  std::call_once(decoded_, [this] {
    Context context{*this, module->architecture};
    std::vector<int> bytes_after_getpc;
    int bytes = 0;
    std::string_view rest = body;
    for (int number = first_line; !rest.empty(); ++number) {
      std::string_view line = TakeUntil(rest, "\n");
      line = Trim(TakeUntil(line, ";"));
      if (TakeSuffix(line, ":")) {
        context.labels[line] = program_.size();
      } else if (!line.empty() && !line.starts_with('.')) {
        if (!IsHint(line)) {
          program_.push_back({{}, number, line, {}});
          bytes_after_getpc.push_back(bytes);
        }
        // Exact for the scalar instructions that form an address, which is all that needs it.
        bytes = line.starts_with("s_getpc") ? 0 : bytes + (Contains(line, "@") ? 8 : 4);
      }
    }
    for (size_t i = 0; i < program_.size(); ++i) {
      Instruction& instruction = program_[i];
      context.bytes_after_getpc = bytes_after_getpc[i];
      try {
        instruction.action = Decode(instruction.text, context);
      } catch (const Fault& fault) {
        instruction.problem = fault.what();
        instruction.action = [fault](Wave&) { throw fault; };
      }
    }
  });
  return program_;
}

}  // namespace amd
