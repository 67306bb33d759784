#include "formats/json.h"

#include <algorithm>
#include <charconv>

#include "formats/limits.h"
#include "formats/utf8.h"

namespace scriptoptim {
namespace {

bool is_surrogate(char32_t point) { return 0xd800 <= point && point < 0xe000; }

}  // namespace

void JsonReader::object(const std::function<void(const std::string&)>& member) {
  sequence('{', '}', [&] {
    const std::string key = string();
    expect(':');
    member(key);
  });
}

void JsonReader::array(const std::function<void()>& element) { sequence('[', ']', element); }

std::string JsonReader::string() {
  expect('"');
  std::string text;
  for (unsigned char letter = next(); letter != '"'; letter = next()) {
    if (letter < 0x20) fail("no control character");
    if (letter == '\\') {
      escape(text);
    } else if (letter >= 0x80) {
      multibyte(letter, text);
    } else {
      text += static_cast<char>(letter);
    }
  }
  return text;
}

int64_t JsonReader::count() {
  const std::string_view digits = number();
  int64_t value = 0;
  const auto [last, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || last != digits.data() + digits.size() || digits.front() == '-')
    fail("a whole number from 0 to 2^63 - 1");
  return value;
}

bool JsonReader::accept(std::string_view word) {
  peek();
  if (!text_.substr(at_).starts_with(word)) return false;
  at_ += word.size();
  return true;
}

void JsonReader::skip() {
  if (peek() == '{') return object([&](const std::string&) { skip(); });
  if (peek() == '[') return array([&] { skip(); });
  if (peek() == '"') {
    string();
  } else if (!accept("true") && !accept("false") && !accept("null")) {
    number();
  }
}

std::string_view JsonReader::verbatim() {
  peek();
  const size_t start = at_;
  skip();
  return text_.substr(start, at_ - start);
}

void JsonReader::end() {
  peek();
  if (at_ != text_.size()) fail("nothing more");
}

// The next letter but white space, or 0 at the end.
char JsonReader::peek() {
  at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size());
  return at_ < text_.size() ? text_[at_] : '\0';
}

char JsonReader::next() {
  if (at_ == text_.size()) fail("the rest of a string");
  return text_[at_++];
}

void JsonReader::expect(char letter) {
  if (!accept({&letter, 1})) fail({'\'', letter, '\''});
}

void JsonReader::sequence(char open, char close, const std::function<void()>& item) {
  expect(open);
  kHeaderDepth.check(++depth_);
  if (peek() != close) {
    do {
      kHeaderValues.check(++values_);
      item();
    } while (accept(","));
  }
  expect(close);
  --depth_;
}

std::string_view JsonReader::number() {
  peek();
  const size_t start = at_;
  const auto one_of = [&](std::string_view letters) {
    const bool found = at_ < text_.size() && letters.find(text_[at_]) != letters.npos;
    at_ += found;
    return found;
  };
  const auto digits = [&] {
    if (!one_of("0123456789")) fail("a number");
    while (one_of("0123456789")) {
    }
  };
  one_of("-");
  if (!one_of("0")) digits();
  if (one_of(".")) digits();
  if (one_of("eE")) {
    one_of("+-");
    digits();
  }
  return text_.substr(start, at_ - start);
}

void JsonReader::escape(std::string& text) {
  constexpr std::string_view kWritten = "\"\\/bfnrt", kMeant = "\"\\/\b\f\n\r\t";
  const char letter = next();
  if (const size_t found = kWritten.find(letter); found != kWritten.npos)
    return text.push_back(kMeant[found]);
  if (letter != 'u') fail("an escape");
  char32_t point = code_unit();
  if (is_surrogate(point)) {
    const char32_t low = point < 0xdc00 && next() == '\\' && next() == 'u' ? code_unit() : 0;
    if (!is_surrogate(low) || low < 0xdc00) fail("a pair of surrogates");
    point = 0x10000 + ((point - 0xd800) << 10) + (low - 0xdc00);
  }
  text += utf8(point);
}

char32_t JsonReader::code_unit() {
  const char digits[] = {next(), next(), next(), next()};
  uint16_t unit = 0;
  if (std::from_chars(digits, std::end(digits), unit, 16).ptr != std::end(digits))
    fail("4 hexadecimal digits");
  return unit;
}

// Bytes are valid if their code point encodes to them again.
void JsonReader::multibyte(unsigned char lead, std::string& text) {
  const int more = lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3;
  char32_t point = lead & 0x3f >> more;
  for (int i = 0; i < more; ++i) point = point << 6 | (next() & 0x3f);
  const std::string bytes = utf8(point);
  if (point > 0x10ffff || is_surrogate(point) || bytes != text_.substr(at_ - more - 1, more + 1))
    fail("UTF-8");
  text += bytes;
}

void JsonReader::fail(const std::string& wanted) const {
  throw std::runtime_error("its header is damaged: at byte " + std::to_string(at_) + " it must have " +
                           wanted);
}

}  // namespace scriptoptim
