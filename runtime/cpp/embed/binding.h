// How an application's tensors take the place of an artifact's.
#pragma once

#include <optional>
#include <vector>

#include "embed/optimizer.h"

namespace scriptoptim {

using detail::NamedTensors;

// The tensors of `given` in the order of `names` if they have just those names, and else in their own.
std::vector<at::Tensor> in_order_of(const std::vector<std::string>& names, const NamedTensors& given);

// The buffers of a job's model, or those that keep_buffers() has left in an optimizer.
NamedTensors buffers_of(const torch::jit::Module& artifact);

// For each of `saved`, the one of `given` that stands for it. Nothing if their number, shapes or dtypes
// differ.
std::optional<std::vector<at::Tensor>> counterparts(const NamedTensors& saved, const NamedTensors& given);

// Has an optimizer, which holds no model, save these very tensors with itself.
void keep_buffers(const torch::jit::Module& optimizer, const NamedTensors& buffers);

// Has the parameters that share memory stepped one after the other. Script cannot see addresses.
void tie_overlapping(const torch::jit::Module& artifact);

// Puts each of `fresh` wherever a job's model or loss holds the same entry of `old`.
void replace_in_model(const torch::jit::Module& job, const std::vector<at::Tensor>& old,
                      const std::vector<at::Tensor>& fresh);

}  // namespace scriptoptim
