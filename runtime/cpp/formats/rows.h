#pragma once

#include <cstdint>
#include <vector>

#include "formats/listing.h"

namespace scriptoptim {

// `factor` times all of `sizes`. Refuses negative sizes, and those whose strides could overflow.
int64_t product_of(const std::vector<int64_t>& sizes, int64_t factor);

// Copies an entry's rows out of its storage, whatever their strides and alignment.
class Rows {
 public:
  // `entry` has a dimension. Throws unless it lies inside its storage.
  explicit Rows(const Entry& entry);

  int64_t row_bytes() const { return row_bytes_; }
  // The row's bytes if they are side by side, and else none.
  std::string_view run_of(int64_t row) const {
    return axes_.empty() ? std::string_view(first_ + row * row_step_, run_bytes_) : std::string_view();
  }
  // Writes row_bytes() to `out`.
  void copy(int64_t row, char* out) const;

 private:
  struct Axis {
    int64_t size;
    int64_t step;  // In bytes.
  };

  char* copy_from(size_t axis, const char* in, char* out) const;

  const char* first_ = nullptr;
  int64_t row_step_ = 0;
  int64_t row_bytes_ = 0;
  // A row is runs of consecutive bytes, along these.
  std::vector<Axis> axes_;
  int64_t run_bytes_ = 0;
};

}  // namespace scriptoptim
