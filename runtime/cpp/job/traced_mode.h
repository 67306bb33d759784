#pragma once

#include <torch/csrc/jit/api/module.h>

#include <memory>

namespace scriptoptim {

// A trace holds the mode that it was made in as constants, which eval() does not reach. This is a copy of
// `forward` with those of dropout and normalisation set for evaluation, or null if it has none.
std::unique_ptr<torch::jit::Function> traced_for_evaluation(const torch::jit::Method& forward);

}  // namespace scriptoptim
