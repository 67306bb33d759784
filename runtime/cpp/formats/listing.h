// What a data file says that it holds. This folder parses bytes that nobody vouches for, and needs no
// tensors. Its functions throw std::runtime_error, with a message that speaks of the file as "it".
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "formats/limits.h"

namespace scriptoptim {

struct Entry {
  // If the entry is no tensor that can be read, what it is, and the rest means nothing.
  std::string instead = {};
  // Whether it may have been meant as a column all the same, as a list or a NumPy array may.
  bool is_array = false;

  c10::ScalarType dtype = c10::ScalarType::Undefined;
  // A view of `storage`, in elements.
  std::vector<int64_t> sizes = {};
  std::vector<int64_t> strides = {};
  int64_t offset = 0;
  bool conjugated = false;
  bool negated = false;

  // Entries with the same key share their storage.
  std::string storage_key = {};
  std::string_view storage = {};

  bool is_column() const { return instead.empty() && !sizes.empty(); }
};

struct Listing {
  std::vector<Entry> entries;
  // One for each entry, or none. A key that is no string has an empty one.
  std::vector<std::string> names;
  // Whether the entries are in an order that their author chose.
  bool ordered = true;
};

}  // namespace scriptoptim
