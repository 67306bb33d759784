#include "formats/pickle.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <stdexcept>

#include "formats/limits.h"
#include "formats/utf8.h"

namespace scriptoptim {
namespace {

using Items = std::vector<const Pickled*>;

template <typename Number>
std::optional<Number> number_in(std::string_view digits, int base = 10) {
  Number value{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(value) : std::nullopt;
}

// Protocol 0 writes text as Latin-1, with \uXXXX and \UXXXXXXXX for the rest.
std::string unescaped(std::string_view line) {
  std::string text;
  while (!line.empty()) {
    const size_t digits = line.starts_with("\\u") ? 4 : line.starts_with("\\U") ? 8 : 0;
    const auto point = digits == 0 ? std::nullopt : number_in<uint32_t>(line.substr(2, digits), 16);
    text += utf8(point.value_or(static_cast<unsigned char>(line.front())));
    line.remove_prefix(point ? std::min(2 + digits, line.size()) : 1);
  }
  return text;
}

// The stack machine that Python's pickletools module describes.
class Machine {
 public:
  Machine(std::string_view bytes, std::deque<Pickled>& values) : bytes_(bytes), values_(values) {}

  const Pickled* run() {
    kHeaderBytes.check(bytes_.size());
    for (char code = take(1)[0]; code != '.'; code = take(1)[0]) execute(code);
    return &top();
  }

 private:
  void execute(char code) {
    // clang-format off
    switch (code) {
      case '\x80': take(1); break;                                              // PROTO
      case '\x95': take(8); break;                                              // FRAME
      case '(': mark(); break;                                                  // MARK
      case '0': discard(); break;                                               // POP
      case '1': pop_marked(); break;                                            // POP_MARK
      case '2': push_again(top()); break;                                       // DUP
      case 'N': push({Kind::None}); break;                                      // NONE
      case '\x88': push_integer(1); break;                                      // NEWTRUE
      case '\x89': push_integer(0); break;                                      // NEWFALSE
      case 'I': case 'L': push_digits(line()); break;                           // INT, LONG
      case 'K': push_integer(number(1)); break;                                 // BININT1
      case 'M': push_integer(number(2)); break;                                 // BININT2
      case 'J': push_integer(static_cast<int32_t>(number(4))); break;           // BININT
      case '\x8a': push_long(number(1)); break;                                 // LONG1
      case '\x8b': push_long(number(4)); break;                                 // LONG4
      case 'F': line(); skip(0, "float"); break;                                // FLOAT
      case 'G': skip(8, "float"); break;                                        // BINFLOAT
      case 'S': line(); skip(0, "bytes"); break;                                // STRING
      case 'C': skip(number(1), "bytes"); break;                                // SHORT_BINBYTES
      case 'B': skip(number(4), "bytes"); break;                                // BINBYTES
      case '\x8e': case '\x96': skip(number(8), "bytes"); break;                // BINBYTES8, BYTEARRAY8
      case '\x97': skip(0, "bytes"); break;                                     // NEXT_BUFFER
      case '\x98': break;                                                       // READONLY_BUFFER
      case 'V': push_text(unescaped(line())); break;                            // UNICODE
      case '\x8c': case 'U': push_text(take(number(1))); break;                 // SHORT_BINUNICODE, -STRING
      case 'X': case 'T': push_text(take(number(4))); break;                    // BINUNICODE, BINSTRING
      case '\x8d': push_text(take(number(8))); break;                           // BINUNICODE8
      case ')': case ']': push({Kind::Sequence}); break;                        // EMPTY_TUPLE, EMPTY_LIST
      case '}': push({Kind::Dict}); break;                                      // EMPTY_DICT
      case '\x8f': skip(0, "set"); break;                                       // EMPTY_SET
      case '\x90': pop_marked(); break;                                         // ADDITEMS
      case '\x91': pop_marked(); skip(0, "set"); break;                         // FROZENSET
      case '\x85': push({Kind::Sequence, "", 0, pop(1)}); break;                // TUPLE1
      case '\x86': push({Kind::Sequence, "", 0, pop(2)}); break;                // TUPLE2
      case '\x87': push({Kind::Sequence, "", 0, pop(3)}); break;                // TUPLE3
      case 't': case 'l': push({Kind::Sequence, "", 0, pop_marked()}); break;   // TUPLE, LIST
      case 'd': push({Kind::Dict, "", 0, pop_marked()}); break;                 // DICT
      case 'a': append(Kind::Sequence, pop(1)); break;                          // APPEND
      case 'e': append(Kind::Sequence, pop_marked()); break;                    // APPENDS
      case 's': append(Kind::Dict, pop(2)); break;                              // SETITEM
      case 'u': append(Kind::Dict, pop_marked()); break;                        // SETITEMS
      case 'p': remember(memo_key(line())); break;                              // PUT
      case 'q': remember(number(1)); break;                                     // BINPUT
      case 'r': remember(number(4)); break;                                     // LONG_BINPUT
      case '\x94': remember(memo_.size()); break;                               // MEMOIZE
      case 'g': recall(memo_key(line())); break;                                // GET
      case 'h': recall(number(1)); break;                                       // BINGET
      case 'j': recall(number(4)); break;                                       // LONG_BINGET
      case 'c': push_global(); break;                                           // GLOBAL
      case '\x93': push_global(pop(2)); break;                                  // STACK_GLOBAL
      case '\x82': skip(1, "object"); break;                                    // EXT1
      case '\x83': skip(2, "object"); break;                                    // EXT2
      case '\x84': skip(4, "object"); break;                                    // EXT4
      case 'R': case '\x81': push_call(pop(2)); break;                          // REDUCE, NEWOBJ
      case '\x92': push_call(pop(3)); break;                                    // NEWOBJ_EX
      case 'i': line(); line(); pop_marked(); skip(0, "object"); break;         // INST
      case 'o': pop_marked(); skip(0, "object"); break;                         // OBJ
      case 'b': build(*pop(1)[0]); break;                                       // BUILD
      case 'P': push_printed_id(line()); break;                                 // PERSID
      case 'Q': push({Kind::Persistent, "", 0, pop(1)[0]->items}); break;       // BINPERSID
      default: fail();
    }
    // clang-format on
  }

  [[noreturn]] static void fail() { throw std::runtime_error("its pickle is damaged"); }

  std::string_view take(size_t count) {
    if (count > bytes_.size()) fail();
    const std::string_view taken = bytes_.substr(0, count);
    bytes_.remove_prefix(count);
    return taken;
  }

  uint64_t number(size_t width) {
    const std::string_view digits = take(width);
    uint64_t value = 0;
    for (size_t i = width; i-- > 0;) value = value << 8 | static_cast<unsigned char>(digits[i]);
    return value;
  }

  std::string_view line() {
    const std::string_view text = take(bytes_.find('\n'));
    take(1);
    return text;
  }

  static uint64_t memo_key(std::string_view digits) {
    const std::optional<uint64_t> key = number_in<uint64_t>(digits);
    if (!key) fail();
    return *key;
  }

  Pickled& top() {
    if (stack_.empty()) fail();
    return *stack_.back();
  }

  Items pop(size_t count) {
    if (count > stack_.size()) fail();
    Items items(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Items pop_marked() {
    if (marks_.empty()) fail();
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  void mark() {
    marks_.push_back(stack_.size());
    kHeaderDepth.check(marks_.size());
  }

  // Protocol 0 has no POP_MARK, and pops a mark as it does a value.
  void discard() {
    if (!marks_.empty() && marks_.back() == stack_.size()) return marks_.pop_back();
    pop(1);
  }

  // Counts the references too, since a few bytes can copy a long list.
  void push(Pickled value) {
    kHeaderValues.check(references_ += value.items.size());
    for (const Pickled* item : value.items) value.depth = std::max(value.depth, item->depth + 1);
    kHeaderDepth.check(value.depth);
    push_again(values_.emplace_back(std::move(value)));
    kHeaderValues.check(values_.size());
  }

  void push_again(Pickled& value) {
    stack_.push_back(&value);
    kHeaderValues.check(stack_.size());
  }

  void push_text(std::string_view text) { push({Kind::Text, std::string(text)}); }

  void push_integer(int64_t value) { push({Kind::Integer, "", value}); }

  void push_digits(std::string_view digits) {
    const auto value = number_in<int64_t>(digits.substr(0, digits.find('L')));
    value ? push_integer(*value) : skip(0, "int");
  }

  void push_long(size_t width) {
    if (width == 0 || width > 8) return skip(width, "int");
    const int unused = 64 - 8 * static_cast<int>(width);
    push_integer(static_cast<int64_t>(number(width) << unused) >> unused);
  }

  void skip(size_t width, const char* type) {
    take(width);
    push({Kind::Other, type});
  }

  void push_global() {
    const std::string_view module = line();
    push_global(module, line());
  }

  void push_global(const Items& names) { push_global(names[0]->text, names[1]->text); }

  void push_global(std::string_view module, std::string_view name) {
    if (module.size() + name.size() >= kLongestName) return skip(0, "object");
    push({Kind::Global, std::string(module).append(".").append(name)});
  }

  // Protocol 0 has only the printed form: ('storage', <class 'torch.FloatStorage'>, '0', 'cpu', 6).
  void push_printed_id(std::string_view id) {
    mark();
    for (bool quoted = false; !id.empty(); quoted = !quoted) {
      const std::string_view piece = id.substr(0, id.find('\''));
      if (quoted) push_text(piece);
      id.remove_prefix(std::min(piece.size() + 1, id.size()));
    }
    push({Kind::Persistent, "", 0, pop_marked()});
  }

  void push_call(const Items& parts) {
    const std::string& name = parts[0]->text;
    const Items& arguments = parts[1]->items;
    if (name.size() > kLongestName) fail();
    // libtorch passes its containers through the first, and protocols 0 and 1 a subclass's through the
    // second.
    const size_t inner = name.starts_with("torch.jit._pickle.") ? 0
                         : name.ends_with("reg._reconstructor") ? 2
                                                                : arguments.size();
    if (inner < arguments.size() && arguments[inner]->kind != Kind::None) {
      push({arguments[inner]->kind, "", 0, arguments[inner]->items});
    } else if (name == "collections.OrderedDict" || name == "collections.defaultdict") {
      push({Kind::Dict});
    } else if (name.ends_with("reg._reconstructor") && !arguments.empty()) {
      push({Kind::Call, arguments[0]->text.substr(0, kLongestName)});
    } else {
      push({Kind::Call, name, 0, arguments});
    }
  }

  // An object that takes items is a subclass of list or dict.
  void append(Kind kind, const Items& items) {
    kHeaderValues.check(references_ += items.size());
    if (top().kind != kind) top() = {kind};
    top().items.insert(top().items.end(), items.begin(), items.end());
  }

  // libtorch's torch::save writes tensors as the attributes of a module. No other state is wanted.
  void build(const Pickled& state) {
    if (top().kind == Kind::Call && top().text.starts_with("__torch__.") && state.kind == Kind::Dict)
      append(Kind::Dict, state.items);
  }

  void remember(uint64_t key) {
    memo_[key] = &top();
    kHeaderValues.check(memo_.size());
  }

  void recall(uint64_t key) {
    if (!memo_.contains(key)) fail();
    push_again(*memo_[key]);
  }

  std::string_view bytes_;
  std::deque<Pickled>& values_;
  std::vector<Pickled*> stack_;
  std::vector<size_t> marks_;
  std::map<uint64_t, Pickled*> memo_;
  size_t references_ = 0;
};

}  // namespace

Pickle::Pickle(std::string_view bytes) : root_(Machine(bytes, values_).run()) {}

}  // namespace scriptoptim
