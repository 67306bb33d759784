#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace scriptoptim {

// Reads JSON (RFC 8259) from left to right, and keeps nothing. The caller says what it expects next.
class JsonReader {
 public:
  explicit JsonReader(std::string_view text) : text_(text) {}

  // The callbacks must read one value.
  void object(const std::function<void(const std::string& key)>& member);
  void array(const std::function<void()>& element);
  std::string string();
  // A whole number from 0 to the greatest int64.
  int64_t count();
  // Reads `word`, such as null, if it is next.
  bool accept(std::string_view word);
  void skip();
  // Skips a value, and returns its text.
  std::string_view verbatim();
  // Only white space may be left.
  void end();

 private:
  char peek();
  char next();
  void expect(char letter);
  void sequence(char open, char close, const std::function<void()>& item);
  std::string_view number();
  void escape(std::string& text);
  char32_t code_unit();
  void multibyte(unsigned char lead, std::string& text);
  [[noreturn]] void fail(const std::string& wanted) const;

  std::string_view text_;
  size_t at_ = 0;
  size_t depth_ = 0;
  size_t values_ = 0;
};

}  // namespace scriptoptim
