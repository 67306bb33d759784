#include "formats/pickle.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "formats/limits.h"

namespace scriptoptim {
namespace {

using Items = std::vector<const Pickled*>;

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
      case 'N': push({Kind::None}); break;                                      // NONE
      case '\x88': push_integer(1); break;                                      // NEWTRUE
      case '\x89': push_integer(0); break;                                      // NEWFALSE
      case 'K': push_integer(number(1)); break;                                 // BININT1
      case 'M': push_integer(number(2)); break;                                 // BININT2
      case 'J': push_integer(static_cast<int32_t>(number(4))); break;           // BININT
      case '\x8a': push_long(number(1)); break;                                 // LONG1
      case 'G': skip(8, "float"); break;                                        // BINFLOAT
      case 'C': skip(number(1), "bytes"); break;                                // SHORT_BINBYTES
      case 'B': skip(number(4), "bytes"); break;                                // BINBYTES
      case '\x8c': push({Kind::Text, std::string(take(number(1)))}); break;     // SHORT_BINUNICODE
      case 'X': push({Kind::Text, std::string(take(number(4)))}); break;        // BINUNICODE
      case ')': case ']': push({Kind::Sequence}); break;                        // EMPTY_TUPLE, EMPTY_LIST
      case '}': push({Kind::Dict}); break;                                      // EMPTY_DICT
      case '\x85': push({Kind::Sequence, "", 0, pop(1)}); break;                // TUPLE1
      case '\x86': push({Kind::Sequence, "", 0, pop(2)}); break;                // TUPLE2
      case '\x87': push({Kind::Sequence, "", 0, pop(3)}); break;                // TUPLE3
      case 't': push({Kind::Sequence, "", 0, pop_marked()}); break;             // TUPLE
      case 'a': append(pop(1)); break;                                          // APPEND
      case 's': append(pop(2)); break;                                          // SETITEM
      case 'e': case 'u': append(pop_marked()); break;                          // APPENDS, SETITEMS
      case 'q': remember(number(1)); break;                                     // BINPUT
      case 'r': remember(number(4)); break;                                     // LONG_BINPUT
      case '\x94': remember(memo_.size()); break;                               // MEMOIZE
      case 'h': recall(number(1)); break;                                       // BINGET
      case 'j': recall(number(4)); break;                                       // LONG_BINGET
      case 'c': push_global(); break;                                           // GLOBAL
      case '\x93': push_global(pop(2)); break;                                  // STACK_GLOBAL
      case 'R': case '\x81': push_call(pop(2)); break;                          // REDUCE, NEWOBJ
      case 'b': pop(1); break;                                                  // BUILD
      case 'Q': push({Kind::Persistent, "", 0, pop(1)[0]->items}); break;       // BINPERSID
      default: fail();
    }
    // clang-format on
  }

  [[noreturn]] static void fail() {
    throw std::runtime_error("its pickle is damaged, or holds more than tensors");
  }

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

  std::string line() {
    const std::string_view text = take(bytes_.find('\n'));
    take(1);
    return std::string(text);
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

  // Counts the references too, since a few bytes can copy a long list.
  void hold(Pickled& value, const Items& items) {
    kHeaderValues.check(references_ += items.size());
    for (const Pickled* item : items) value.depth = std::max(value.depth, item->depth + 1);
    kHeaderDepth.check(value.depth);
  }

  void push(Pickled value) {
    hold(value, value.items);
    stack_.push_back(&values_.emplace_back(std::move(value)));
    kHeaderValues.check(values_.size());
  }

  void push_integer(int64_t value) { push({Kind::Integer, "", value}); }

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
    const std::string module = line();
    push_global(module, line());
  }

  void push_global(const Items& names) { push_global(names[0]->text, names[1]->text); }

  void push_global(const std::string& module, const std::string& name) {
    if (module.size() + name.size() >= kLongestName) fail();
    push({Kind::Global, module + "." + name});
  }

  void push_call(const Items& parts) {
    const std::string& name = parts[0]->text;
    if (name.size() > kLongestName) fail();
    if (name == "collections.OrderedDict" || name == "collections.defaultdict") return push({Kind::Dict});
    push({Kind::Call, name, 0, parts[1]->items});
  }

  void append(const Items& items) {
    hold(top(), items);
    top().items.insert(top().items.end(), items.begin(), items.end());
  }

  void remember(uint64_t key) {
    memo_[key] = &top();
    kHeaderValues.check(memo_.size());
  }

  void recall(uint64_t key) {
    if (!memo_.contains(key)) fail();
    stack_.push_back(memo_[key]);
    kHeaderValues.check(stack_.size());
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
