#include "formats/rows.h"

#include <algorithm>
#include <cstring>

namespace scriptoptim {
namespace {

bool lies_inside(const Entry& entry, int64_t elements) {
  if (entry.strides.size() != entry.sizes.size() || entry.offset < 0) return false;
  int64_t last = entry.offset;
  for (size_t dim = 0; dim < entry.sizes.size(); ++dim) {
    int64_t span = 0;
    if (entry.strides[dim] < 0 || __builtin_mul_overflow(entry.sizes[dim] - 1, entry.strides[dim], &span) ||
        __builtin_add_overflow(last, span, &last)) {
      return false;
    }
  }
  return last < elements;
}

}  // namespace

int64_t product_of(const std::vector<int64_t>& sizes, int64_t factor) {
  for (const int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(factor, std::max<int64_t>(size, 1), &factor))
      throw std::runtime_error("it has a tensor of an impossible shape");
  }
  return std::ranges::count(sizes, 0) > 0 ? 0 : factor;
}

Rows::Rows(const Entry& entry) {
  const auto width = static_cast<int64_t>(c10::elementSize(entry.dtype));
  const int64_t bytes = product_of(entry.sizes, width);
  if (bytes == 0) return;
  if (!lies_inside(entry, std::ssize(entry.storage) / width))
    throw std::runtime_error("it has a tensor that is out of bounds of its storage");
  first_ = entry.storage.data() + entry.offset * width;
  row_step_ = entry.sizes[0] > 1 ? entry.strides[0] * width : 0;
  row_bytes_ = bytes / entry.sizes[0];
  run_bytes_ = width;
  for (size_t dim = entry.sizes.size(); dim-- > 1;) {
    if (entry.sizes[dim] == 1) continue;
    const Axis axis{entry.sizes[dim], entry.strides[dim] * width};
    if (axes_.empty() && axis.step == run_bytes_) {
      run_bytes_ *= axis.size;
    } else {
      axes_.insert(axes_.begin(), axis);
    }
  }
}

void Rows::copy(int64_t row, char* out) const {
  if (row_bytes_ > 0) copy_from(0, first_ + row * row_step_, out);
}

char* Rows::copy_from(size_t axis, const char* in, char* out) const {
  const Axis along = axis < axes_.size() ? axes_[axis] : Axis{1, 0};
  const int64_t size = along.size, step = along.step;
  if (axis + 1 < axes_.size()) {
    for (int64_t i = 0; i < size; ++i) out = copy_from(axis + 1, in + i * step, out);
    return out;
  }
  // pandas keeps a table by columns, so that each run is one number. A constant length needs no call.
  const auto runs = [&](auto length) {
    for (int64_t i = 0; i < size; ++i, out += length) std::memcpy(out, in + i * step, length);
    return out;
  };
  if (run_bytes_ == 4) return runs(std::integral_constant<size_t, 4>());
  if (run_bytes_ == 8) return runs(std::integral_constant<size_t, 8>());
  return runs(run_bytes_);
}

}  // namespace scriptoptim
