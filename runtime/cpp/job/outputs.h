// The tensors in what a model returns.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <utility>
#include <vector>

namespace scriptoptim {

using Outputs = std::vector<std::pair<std::string, at::Tensor>>;

// A single one is "output", a tuple's are "output.0" and so on, and a dict's have its keys. So have those of
// a named tuple with a `loss`.
Outputs named_outputs(const c10::IValue& output);
// Undefined if there is none.
at::Tensor output_named(const Outputs& outputs, const std::string& name);

}  // namespace scriptoptim
