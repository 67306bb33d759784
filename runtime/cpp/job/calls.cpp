#include "job/calls.h"

#include <algorithm>

#include "common/input_error.h"

namespace scriptoptim {
namespace {

bool is_whole(const Batch& batch) { return std::ranges::all_of(batch, &at::Tensor::defined); }

}  // namespace

bool has_criterion(const Optimizer& job) {
  return job.module().attr("criterion").toModule().get_method("forward").num_inputs() > 2;
}

at::Tensor loss_from(const Optimizer& job, const c10::IValue& output, const Batch& batch) {
  if (has_criterion(job))
    return job.module().attr("criterion").toModule().forward({output, batch.back()}).toTensor();
  if (!output.isTensor())
    throw std::runtime_error("the job was saved with no loss, and the model's output is no tensor");
  return output.toTensor();
}

std::span<const c10::Argument> forward_arguments(const Optimizer& job) {
  return std::span(job.module().get_method("forward").function().getSchema().arguments()).subspan(1);
}

std::span<const at::Tensor> inputs_of(const Optimizer& job, const Batch& batch) {
  return std::span(batch).first(batch.size() - has_criterion(job));
}

std::vector<c10::IValue> arguments_of(const Optimizer& job, std::span<const at::Tensor> inputs) {
  std::vector<c10::IValue> arguments(inputs.begin(), inputs.end());
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    if (!inputs[slot].defined()) arguments[slot] = forward_arguments(job)[slot].default_value().value();
  }
  return arguments;
}

at::Tensor loss_of(const Optimizer& job, const Batch& batch) {
  if (is_whole(batch)) return job.call("loss", {batch}).toTensor();
  return loss_from(job, job.call("forward", arguments_of(job, inputs_of(job, batch))), batch);
}

double step_with(const Optimizer& job, const std::function<LossAndGradients()>& gradients) {
  const auto call = [&](const std::string& method, std::vector<c10::IValue> arguments) {
    return as_input_error([&] { return job.call(method, std::move(arguments)); });
  };
  const auto [loss, grads] = gradients();
  if (!job.module().attr("searches").toBool()) {
    call("step", {grads});
    return loss;
  }
  for (bool again = call("_search", {loss, grads, true}).toBool(); again;) {
    const auto [later_loss, later_grads] = gradients();
    again = call("_search", {later_loss, later_grads, false}).toBool();
  }
  return loss;
}

double train_step(const Optimizer& job, const Batch& batch) {
  if (is_whole(batch)) return job.call("train_step", {batch}).toTensor().item<double>();
  return step_with(job, [&]() -> LossAndGradients {
    const at::Tensor loss = loss_of(job, batch);
    c10::IValue grads = job.call("_gradients_of", {loss});
    return {loss.item<double>(), std::move(grads)};
  });
}

}  // namespace scriptoptim
