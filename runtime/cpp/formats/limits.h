// What bounds the time and the memory that a file's header can take.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

namespace scriptoptim {

struct Limit {
  size_t most;
  const char* of;

  void check(size_t count) const {
    if (count > most) throw std::runtime_error("it exceeds the limit of " + std::to_string(most) + " " + of);
  }
};

// That of the safetensors package.
inline constexpr Limit kHeaderBytes{100'000'000, "bytes in a header"};
inline constexpr Limit kHeaderDepth{64, "levels of nesting in a header"};
inline constexpr Limit kHeaderValues{5'000'000, "values in a header"};
inline constexpr Limit kEntries{10'000, "columns; a column is one tensor with a row for each example"};
inline constexpr Limit kDimensions{64, "dimensions in a tensor"};

}  // namespace scriptoptim
