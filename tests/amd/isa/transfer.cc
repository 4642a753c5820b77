#include "isa/transfer.h"

#include "machine/text.h"

namespace amd {

std::string Spellings(std::string_view prefix, const NamedFormat& format) {
  std::string names = Join(prefix, format.legacy);
  for (std::string_view rest = format.modern; !rest.empty();) {
    names += Join(" ", prefix, TakeUntil(rest, " "));
  }
  return names;
}

}  // namespace amd
