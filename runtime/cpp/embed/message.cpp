#include "embed/message.h"

#include <c10/util/Exception.h>

#include <string_view>

namespace scriptoptim {
namespace {

// What follows the last line that starts as "ValueError: " or "builtins.ValueError: " does.
std::string_view after_traceback(std::string_view text) {
  constexpr std::string_view kNameLetters =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.";
  for (size_t line = text.rfind('\n'); line != text.npos && line > 0; line = text.rfind('\n', line - 1)) {
    const std::string_view rest = text.substr(line + 1);
    const size_t end = rest.find_first_not_of(kNameLetters);
    if (end == rest.npos || !rest.substr(end).starts_with(": ")) continue;
    const std::string_view name = rest.substr(0, end);
    if (name.ends_with("Error") || name.ends_with("Exception")) return rest.substr(end + 2);
  }
  return text;
}

}  // namespace

std::string message_of(const std::exception& error) {
  const auto* from_c10 = dynamic_cast<const c10::Error*>(&error);
  std::string_view text = from_c10 ? from_c10->what_without_backtrace() : error.what();
  if (text.find("Traceback of TorchScript") != text.npos) text = after_traceback(text);
  const size_t start = text.find_first_not_of(" \n");
  if (start == text.npos) return "an error with no message";
  text.remove_prefix(start);
  return std::string(text.substr(0, text.find('\n')));
}

}  // namespace scriptoptim
