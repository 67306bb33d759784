#pragma once

#include <torch/csrc/jit/api/module.h>

#include <memory>

namespace scriptoptim {

// A copy of `forward` for trials. It has no dropout, and its batch norms normalise each row alone. Unlike
// evaluation mode, it keeps the terms that a model adds to its loss only in training.
std::unique_ptr<torch::jit::Function> with_rows_apart(const torch::jit::Method& forward);

}  // namespace scriptoptim
