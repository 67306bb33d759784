// Decides whether a tensor can be read as a plain run of reals.
#pragma once

#include <c10/core/TensorImpl.h>

#include <algorithm>
#include <string_view>

#include "native/abi.h"

namespace scriptoptim::native {

inline Format format_of(c10::ScalarType type) {
  switch (type) {
    case c10::kFloat:
    case c10::kComplexFloat:
      return Format::kFloat;
    case c10::kDouble:
    case c10::kComplexDouble:
      return Format::kDouble;
    case c10::kBFloat16:
      return Format::kBFloat16;
    case c10::kHalf:
      return Format::kHalf;
    default:
      return Format::kAbsent;
  }
}

// Of state, which may be codes too.
inline Format stored_format_of(c10::ScalarType type) {
  return type == c10::kChar ? Format::kSigned8 : type == c10::kByte ? Format::kUnsigned8 : format_of(type);
}

// A complex element is two.
inline Index count_reals(const c10::TensorImpl& tensor, Format format) {
  return tensor.numel() * (static_cast<Index>(tensor.itemsize()) == size_of(format) ? 1 : 2);
}

// Null unless the elements fill one stretch of memory that holds their very values. Any further
// dispatch key means that it may not: a subclass, a conjugate or negative view, a batched tensor.
inline char* plain_data(c10::TensorImpl& tensor, bool to_write) {
  static const c10::DispatchKeySet kPlain({c10::DispatchKey::CPU, c10::DispatchKey::ADInplaceOrView,
                                           c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutocastCPU,
                                           c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCUDA,
                                           c10::DispatchKey::AutocastCUDA});
  if ((tensor.key_set() | kPlain) != kPlain || !tensor.has_storage() || tensor.numel() == 0) return nullptr;
  if (!tensor.is_contiguous() && !tensor.is_non_overlapping_and_dense()) return nullptr;
  const c10::Storage& storage = tensor.unsafe_storage();
  const std::size_t width = tensor.itemsize(), offset = tensor.storage_offset() * width;
  if (storage.nbytes() < offset + tensor.numel() * width) return nullptr;
  void* start = to_write ? storage.mutable_data() : const_cast<void*>(storage.data());
  return start ? static_cast<char*>(start) + offset : nullptr;
}

// Whether two dense tensors have one shape and keep their elements in one order.
inline bool lines_up(const c10::TensorImpl& a, const c10::TensorImpl& b) {
  const c10::IntArrayRef sizes = a.sizes(), others = b.sizes();
  if (sizes.size() != others.size()) return false;
  const bool contiguous = a.is_contiguous() && b.is_contiguous();
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != others[dim]) return false;
    if (!contiguous && sizes[dim] != 1 && a.strides()[dim] != b.strides()[dim]) return false;
  }
  return true;
}

// The length of one dimension of state. `letter` is from one of a Rank's shapes.
inline std::int64_t length_for(char letter, c10::IntArrayRef of_param) {
  std::int64_t length = 1;
  for (int axis = 0; (letter - '@') >> axis; ++axis) {
    if ((letter - '@') >> axis & 1) length *= of_param[axis];
  }
  return length;
}

inline bool has_shape(const c10::TensorImpl& tensor, std::string_view letters, c10::IntArrayRef of_param) {
  const auto fits = [&](std::int64_t length, char letter) { return length == length_for(letter, of_param); };
  const c10::IntArrayRef sizes = tensor.sizes();
  return tensor.is_contiguous() &&
         std::equal(sizes.begin(), sizes.end(), letters.begin(), letters.end(), fits);
}

}  // namespace scriptoptim::native
