// Small helpers for reading assembly.
#pragma once

#include <algorithm>
#include <charconv>
#include <string_view>
#include <utility>

#include "machine/fault.h"
#include "machine/numbers.h"

namespace amd {

inline std::string_view Trim(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t");
  if (first == text.npos) return {};
  return text.substr(first, text.find_last_not_of(" \t") + 1 - first);
}

// Removes and returns what precedes the separator, or everything if there is none.
inline std::string_view TakeUntil(std::string_view& text, std::string_view separator) {
  const size_t end = std::min(text.find(separator), text.size());
  const std::string_view head = text.substr(0, end);
  text.remove_prefix(std::min(end + separator.size(), text.size()));
  return head;
}

inline bool TakePrefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

inline bool TakeSuffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

inline bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != text.npos;
}

inline i64 ParseInteger(std::string_view text) {
  std::string_view digits = text;
  const bool negative = TakePrefix(digits, "-");
  const int base = TakePrefix(digits, "0x") ? 16 : 10;
  u64 value = 0;
  const char* end = digits.data() + digits.size();
  const auto parsed = std::from_chars(digits.data(), end, value, base);
  if (parsed.ec != std::errc() || parsed.ptr != end) Fail("unknown operand ", text);
  return negative ? -value : value;
}

}  // namespace amd
