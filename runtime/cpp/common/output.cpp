#include "common/output.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <system_error>

namespace scriptoptim {
namespace {

int stdout_error = 0;

std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < 0x20) {
      char escape[7];
      std::snprintf(escape, sizeof escape, "\\u%04x", static_cast<unsigned char>(letter));
      json += escape;
    } else {
      json += letter;
    }
  }
  return json + '"';
}

}  // namespace

JsonLine& JsonLine::add(std::string_view key, std::string_view text) {
  return add_json(key, json_string(text));
}

JsonLine& JsonLine::add(std::string_view key, double number) {
  if (!std::isfinite(number)) return add_json(key, "null");
  char digits[32];
  return add_json(key, {digits, std::to_chars(digits, digits + sizeof digits, number).ptr});
}

JsonLine& JsonLine::add_json(std::string_view key, std::string_view json) {
  if (!members_.empty()) members_ += ", ";
  members_.append(json_string(key)).append(": ").append(json);
  return *this;
}

void JsonLine::print() const {
  const bool failed = std::fputs((str() + "\n").c_str(), stdout) < 0 || std::fflush(stdout) != 0;
  if (failed && errno != EPIPE) stdout_error = errno;
}

void check_stdout() {
  if (stdout_error) throw std::system_error(stdout_error, std::generic_category(), "cannot write to stdout");
}

std::string joined(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

std::string in_quotes(std::string_view name) {
  constexpr size_t kLongest = 100;
  size_t length = std::min(name.size(), kLongest);
  // Not within a character of UTF-8.
  while (0 < length && length < name.size() && (name[length] & 0xc0) == 0x80) --length;
  std::string text(name.substr(0, length));
  std::ranges::replace_if(text, [](unsigned char letter) { return letter < 0x20; }, '?');
  return "'" + text + (length < name.size() ? "...'" : "'");
}

void note(const std::string& message) { std::fputs(("scriptoptim-run: " + message + "\n").c_str(), stderr); }

}  // namespace scriptoptim
