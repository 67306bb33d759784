// How gradients reach an artifact's methods.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

#include <vector>

namespace scriptoptim {

// An undefined tensor becomes None.
inline c10::IValue optional_tensors(const std::vector<at::Tensor>& grads) {
  c10::impl::GenericList list(c10::OptionalType::ofTensor());
  list.reserve(grads.size());
  for (const at::Tensor& grad : grads) list.push_back(grad.defined() ? c10::IValue(grad) : c10::IValue());
  return list;
}

}  // namespace scriptoptim
