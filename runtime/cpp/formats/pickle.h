// Reads a pickle as plain data, and runs none of it.
//
// libtorch's own unpickler does not serve for data: it fails on an OrderedDict, and reads a storage
// again for each view of it.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace scriptoptim {

// Of a Python module, class or function.
inline constexpr size_t kLongestName = 256;

struct Pickled {
  enum class Kind {
    None,
    Integer,  // A bool too.
    Text,
    Other,       // A value that data never needs. `text` is its type.
    Sequence,    // A tuple or a list.
    Dict,        // `items` are keys and values in turn.
    Global,      // `text` is the dotted name.
    Call,        // `text` is what is called, and `items` are its arguments.
    Persistent,  // `items` are the parts of its id.
  };

  Kind kind;
  std::string text = {};
  int64_t integer = 0;
  std::vector<const Pickled*> items = {};
  size_t depth = 0;  // Of the values that it was made of.
};

using Kind = Pickled::Kind;

class Pickle {
 public:
  // Throws std::runtime_error if `bytes` are not a pickle, or exceed a limit.
  explicit Pickle(std::string_view bytes);

  const Pickled& root() const { return *root_; }

 private:
  std::deque<Pickled> values_;
  const Pickled* root_;
};

}  // namespace scriptoptim
