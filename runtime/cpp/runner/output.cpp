#include "runner/output.h"

#include <charconv>
#include <cmath>
#include <cstdio>

namespace scriptoptim {
namespace {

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
  std::fputs((str() + "\n").c_str(), stdout);
  std::fflush(stdout);
}

void note(const std::string& message) { std::fputs(("scriptoptim-run: " + message + "\n").c_str(), stderr); }

}  // namespace scriptoptim
