// How an application's tensors take the place of an artifact's.
#pragma once

#include <string>
#include <vector>

#include "embed/matching.h"
#include "embed/optimizer.h"

namespace scriptoptim {

// The optimizer's parameters. If it was given no names, they have those of a job's model, or those that
// keep_names() has left.
NamedTensors params_of(const torch::jit::Module& artifact);

// The parameters of a job's model that its optimizer does not step.
NamedTensors frozen_params_of(const torch::jit::Module& artifact);

// The buffers of a job's model, or those that keep_buffers() has left in an optimizer.
NamedTensors buffers_of(const torch::jit::Module& artifact);

// Has an optimizer that was given no names save those of its parameters in `model`, for a later resume.
void keep_names(const torch::jit::Module& optimizer, const NamedTensors& model);

// Has an optimizer, which holds no model, save these very tensors with itself.
void keep_buffers(const torch::jit::Module& optimizer, const NamedTensors& buffers);

// Has the parameters that share memory stepped one after the other. Script cannot see addresses.
void tie_overlapping(const torch::jit::Module& artifact);

// Puts each of `fresh` wherever a job's model or loss holds the same entry of `old`.
void replace_in_model(const torch::jit::Module& job, const std::vector<at::Tensor>& old,
                      const std::vector<at::Tensor>& fresh);

}  // namespace scriptoptim
