#include "job/calls.h"

#include <algorithm>
#include <iterator>

#include "common/input_error.h"
#include "data/mapping.h"
#include "embed/early_steps.h"
#include "embed/gradients.h"
#include "job/outputs.h"

namespace scriptoptim {
namespace {

bool is_whole(const Batch& batch) { return std::ranges::all_of(batch, &at::Tensor::defined); }

}  // namespace

void start_training(Optimizer& job) {
  if (!model_of(job).is_training()) job.module().train();
  job.module().setattr("training", true);
  job.use_average(false);
}

bool has_criterion(const Optimizer& job) {
  return job.module().attr("criterion").toModule().get_method("forward").num_inputs() > 2;
}

at::Tensor loss_from(const Optimizer& job, const c10::IValue& output, const Batch& batch) {
  if (has_criterion(job))
    return job.module().attr("criterion").toModule().forward({output, batch.back()}).toTensor();
  const at::Tensor loss = output.isTensor() ? output.toTensor() : output_named(named_outputs(output), "loss");
  if (!loss.defined())
    throw std::runtime_error(
        "the job was saved with no loss, and the model gives none: the batch may lack its labels");
  return loss;
}

std::span<const c10::Argument> forward_arguments(const Optimizer& job) {
  return std::span(job.module().get_method("forward").function().getSchema().arguments()).subspan(1);
}

std::span<const at::Tensor> inputs_of(const Optimizer& job, const Batch& batch) {
  return std::span(batch).first(batch.size() - has_criterion(job));
}

// Not by the job's own forward, which in evaluation mode moves the parameters to their average.
c10::IValue forward_of(const Optimizer& job, std::span<const at::Tensor> inputs, torch::jit::Function* copy) {
  const torch::jit::Module model = model_of(job);
  std::vector<c10::IValue> arguments = {model._ivalue()};
  for (size_t slot = 0; slot < inputs.size(); ++slot)
    arguments.push_back(inputs[slot].defined() ? inputs[slot]
                                               : forward_arguments(job)[slot].default_value().value());
  return (copy ? *copy : model.get_method("forward").function())(std::move(arguments));
}

at::Tensor loss_of(const Optimizer& job, const Batch& batch) {
  // It words the error for a wrong number of columns.
  if (is_whole(batch)) return job.call("loss", {batch}).toTensor();
  return loss_from(job, forward_of(job, inputs_of(job, batch)), batch);
}

c10::IValue last_gradients_of(const Optimizer& job, const at::Tensor& loss, const Completion& complete) {
  const Engine engine(job.module());
  if (!engine.in_backward() || loss.numel() != 1 || !loss.requires_grad())
    return job.call("_gradients_of", {loss});
  const auto step = [&](std::vector<at::Tensor> grads) {
    for (size_t i = 0; complete && i < grads.size(); ++i) {
      if (grads[i].defined()) grads[i] = complete(i, grads[i]);
    }
    engine.step_early(optional_tensors(grads));
  };
  std::vector<at::Tensor> grads = engine.params(), trainable;
  std::ranges::copy_if(grads, std::back_inserter(trainable), &at::Tensor::requires_grad);
  const std::shared_ptr<EarlySteps> steps = EarlySteps::start(engine, step, /*steps_rest=*/false);
  try {
    loss.backward({}, false, false, trainable);
  } catch (...) {
    steps->end();
    if (engine.has_stepped_early())
      job.call("step", {optional_tensors(std::vector<at::Tensor>(grads.size()))});
    throw;
  }
  for (at::Tensor& entry : grads) entry = at::Tensor(entry.grad());
  steps->end();
  if (!engine.has_stepped_early() && std::ranges::none_of(grads, &at::Tensor::defined))
    return job.call("_gradients_of", {loss});  // It words the error.
  return optional_tensors(grads);
}

std::optional<double> step_with(const Optimizer& job,
                                const std::function<std::optional<LossAndGradients>()>& gradients) {
  const auto call = [&](const std::string& method, std::vector<c10::IValue> arguments) {
    return as_input_error([&] { return job.call(method, std::move(arguments)); });
  };
  const std::optional<LossAndGradients> first = gradients();
  if (!first) return std::nullopt;
  const auto& [loss, grads] = *first;
  if (!job.module().attr("searches").toBool()) {
    call("step", {grads});
    return loss;
  }
  try {
    for (bool again = call("_search", {loss, grads, true}).toBool(); again;) {
      const std::optional<LossAndGradients> later = gradients();
      if (!later) throw InputError("no label counts in a later evaluation of the same batch");
      again = call("_search", {later->first, later->second, false}).toBool();
    }
  } catch (const DataLost& loss_of_data) {
    // The parameters are in the middle of a search, so there is no whole step to save.
    throw std::runtime_error(loss_of_data.what());
  }
  return loss;
}

}  // namespace scriptoptim
