#pragma once

#include <torch/csrc/jit/api/module.h>

#include <memory>

namespace scriptoptim {

// A trace of the user's own holds the mode that it was made in as constants, which eval() does not reach.
// This is a copy of its `forward` with those of dropout and normalisation set for evaluation, or null if it
// has none.
std::unique_ptr<torch::jit::Function> traced_for_evaluation(const torch::jit::Module& job);

// Throws InputError if that copy would still draw random numbers, as stochastic depth does.
void check_can_evaluate(const torch::jit::Module& job);

}  // namespace scriptoptim
