// What the runner prints: JSON lines on stdout for programs, and notes on stderr for people.
#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <vector>

namespace scriptoptim {

// JsonLine().add("steps", 3).add("kernel", "native").print()
class JsonLine {
 public:
  JsonLine& add(std::string_view key, std::string_view text);
  // NaN and the infinities, which JSON lacks, become null.
  JsonLine& add(std::string_view key, double number);
  template <std::integral Integer>
  JsonLine& add(std::string_view key, Integer number) {
    if constexpr (std::same_as<Integer, bool>) return add_json(key, number ? "true" : "false");
    return add_json(key, std::to_string(number));
  }
  JsonLine& add_json(std::string_view key, std::string_view json);

  std::string str() const { return "{" + members_ + "}"; }
  // Writes the line to stdout, and flushes it.
  void print() const;

 private:
  std::string members_;
};

// Throws if a line has been lost, unless that was because its reader had left.
void check_stdout();

// For messages: "a, b, c".
std::string joined(const std::vector<std::string>& names);

// For messages: 'name', cut short if it is long, and with no control characters.
std::string in_quotes(std::string_view name);

// Writes one line to stderr, after the program's name.
void note(const std::string& message);

}  // namespace scriptoptim
