// Calls a job on a batch. An undefined tensor in a batch leaves its argument at the default, which the job's
// own methods cannot do, as they fill the arguments in order.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "embed/optimizer.h"

namespace scriptoptim {

using Batch = std::vector<at::Tensor>;
// The loss, and a list with each parameter's gradient or None.
using LossAndGradients = std::pair<double, c10::IValue>;

inline torch::jit::Module model_of(const Optimizer& job) { return job.module().attr("model").toModule(); }

// A model that is training keeps the modes of its parts, such as a frozen batch norm.
void start_training(Optimizer& job);

// If not, the whole batch goes to the model, whose output, or its field `loss`, is the loss.
bool has_criterion(const Optimizer& job);
// The loss of `batch`, for which the model has given `output`.
at::Tensor loss_from(const Optimizer& job, const c10::IValue& output, const Batch& batch);

// Without `self`.
std::span<const c10::Argument> forward_arguments(const Optimizer& job);
// The part of `batch` that goes to the model.
std::span<const at::Tensor> inputs_of(const Optimizer& job, const Batch& batch);
// The model's output. `copy` stands in for its forward, if it is not null.
c10::IValue forward_of(const Optimizer& job, std::span<const at::Tensor> inputs,
                       torch::jit::Function* copy = nullptr);

at::Tensor loss_of(const Optimizer& job, const Batch& batch);

// Turns a parameter's gradient of the last loss into the one to step on.
using Completion = std::function<at::Tensor(size_t index, const at::Tensor& grad)>;

// The gradients of the last loss of a step. A job that is in_backward steps its large parameters meanwhile,
// and gives None for those.
c10::IValue last_gradients_of(const Optimizer& job, const at::Tensor& loss, const Completion& complete = {});

// One step, for which `gradients` is called as often as the rule asks. Returns the first loss, or nothing,
// with no step, if `gradients` has none to give.
std::optional<double> step_with(const Optimizer& job,
                                const std::function<std::optional<LossAndGradients>()>& gradients);

}  // namespace scriptoptim
