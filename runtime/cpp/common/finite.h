#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>

namespace scriptoptim {

inline bool is_finite(const at::Tensor& tensor) {
  at::Tensor values = tensor.is_sparse() ? tensor._values() : tensor.detach();
  if (values.layout() != at::kStrided) values = values.values();  // CSR and its kin.
  if (values.is_complex()) values = values.abs();
  // Integers are always finite, and torch cannot reduce 8-bit floats.
  if (values.numel() == 0 || !values.is_floating_point() || values.element_size() == 1) return true;
  // Unlike isfinite(), this makes no temporary of the tensor's size. Both ends are NaN if any element is.
  const auto [least, greatest] = values.aminmax();
  return std::isfinite(least.item<double>()) && std::isfinite(greatest.item<double>());
}

}  // namespace scriptoptim
