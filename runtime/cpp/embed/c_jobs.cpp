// The part of c_api.h that runs a job's model. It does so as the runner does, with the runner's own code.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <filesystem>

#include "deploy/weights.h"
#include "embed/binding.h"
#include "embed/c_calls.h"
#include "job/inference.h"
#include "job/outputs.h"
#include "job/traced_mode.h"

namespace scriptoptim::from_c {
namespace {

// Keeps tensors and their names alive for C.
class Lent {
 public:
  void hand_out(Outputs tensors, const scriptoptim_named_tensor** first, size_t* count) {
    tensors_ = std::move(tensors);
    views_.clear();
    for (const auto& [name, tensor] : tensors_) {
      at::toDLPackNonOwning(tensor, &views_.emplace_back(name.c_str()).tensor);
    }
    *given(first, "the place for the tensors") = views_.data();
    *given(count, "the place for their count") = views_.size();
  }

 private:
  Outputs tensors_;
  std::vector<scriptoptim_named_tensor> views_;
};

template <typename Action>
scriptoptim_status with_job(scriptoptim_optimizer* job, const Action& action) noexcept {
  return with(job, [&](Optimizer& self) {
    if (!self.is_job()) throw Error("the artifact holds an optimizer but no model; save it with model=");
    // TorchScript would rewrite the model after its first calls, which takes long and rounds otherwise.
    const torch::jit::GraphOptimizerEnabledGuard as_saved(false);
    action(self);
  });
}

// Copies, on the model's device: a model may write to its inputs, or keep them.
Batch batch_for(const Optimizer& job, const DLTensor* const* views, size_t count, bool has_target) {
  Batch batch = tensors(views, count, "tensor");
  const std::span<const c10::Argument> arguments = forward_arguments(job);
  if (has_target && (batch.empty() || !batch.back().defined())) throw Error("the batch lacks its target");
  const size_t inputs = batch.size() - has_target;
  if (inputs > arguments.size())
    throw Error(c10::str("the model takes at most ", arguments.size(), " inputs, but got ", inputs));
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    if ((slot >= inputs || !batch[slot].defined()) && !arguments[slot].default_value())
      throw Error("the batch lacks the model's input '" + arguments[slot].name() + "'" +
                  (has_target ? "; its last tensor is the target" : ""));
  }
  const c10::Device device = job.params().at(0).device();
  for (at::Tensor& tensor : batch) {
    if (tensor.defined()) tensor = tensor.to(tensor.options().device(device), false, /*copy=*/true);
  }
  return batch;
}

// `use` gets the model's output, while the job is still in that mode.
template <typename Use>
void run_in_mode(Optimizer& job, int mode, std::span<const at::Tensor> inputs, const Use& use) {
  if (mode == SCRIPTOPTIM_EVALUATION) {
    check_can_evaluate(job.module());
    const Inference inference(job);
    use(inference.forward(inputs));
  } else if (mode == SCRIPTOPTIM_TRAINING) {
    start_training(job);
    use(forward_of(job, inputs));
  } else {
    throw Error(c10::str("the mode is ", mode, ", which is no scriptoptim_mode"));
  }
}

}  // namespace

extern "C" {

scriptoptim_status scriptoptim_params(scriptoptim_optimizer* optimizer,
                                      const scriptoptim_named_tensor** params, size_t* count) {
  thread_local Lent lent;
  return with(optimizer, [&](Optimizer& self) {
    NamedTensors own = params_of(self.module());
    own.names.resize(own.tensors.size());
    Outputs named;
    for (size_t i = 0; i < own.names.size(); ++i) named.emplace_back(own.names[i], own.tensors[i]);
    lent.hand_out(std::move(named), params, count);
    optimizer->has_shown_params = true;
  });
}

scriptoptim_status scriptoptim_set_threads(int count) {
  return guarded([&] {
    if (count < 1 || count > 4096)
      throw Error(c10::str("the threads are ", count, ", but must be 1 to 4096"));
    at::set_num_threads(count);
  });
}

scriptoptim_status scriptoptim_get_threads(int* count) {
  return guarded([&] { *given(count, "count") = at::get_num_threads(); });
}

scriptoptim_status scriptoptim_set_seed(uint64_t seed) {
  return guarded([&] { at::manual_seed(seed); });
}

scriptoptim_status scriptoptim_train_step(scriptoptim_optimizer* job, const DLTensor* const* batch,
                                          size_t count, double* loss) {
  return with_job(job, [&](Optimizer& self) {
    const at::AutoGradMode with_grad(true);
    start_training(self);
    if (!job->health) job->health.emplace(self.module());
    // A step that fails or is skipped leaves the model's buffers as they were.
    ModelState before(self.module());
    const int64_t steps = self.steps();
    const auto undo = c10::make_scope_exit([&] {
      if (self.steps() == steps) before.put_copies();
    });
    const std::optional<double> first = step_with(self, [&] {
      const Batch own = batch_for(self, batch, count, has_criterion(self));
      const at::Tensor value = loss_from(self, forward_of(self, inputs_of(self, own)), own);
      const c10::IValue grads = last_gradients_of(self, value);
      return LossAndGradients(value.item<double>(), grads);
    });
    if (loss) *loss = *first;
  });
}

scriptoptim_status scriptoptim_loss(scriptoptim_optimizer* job, scriptoptim_mode mode,
                                    const DLTensor* const* batch, size_t count, double* loss) {
  return with_job(job, [&](Optimizer& self) {
    given(loss, "loss");
    const Batch own = batch_for(self, batch, count, has_criterion(self));
    run_in_mode(self, mode, inputs_of(self, own),
                [&](const c10::IValue& output) { *loss = loss_from(self, output, own).item<double>(); });
  });
}

scriptoptim_status scriptoptim_forward(scriptoptim_optimizer* job, scriptoptim_mode mode,
                                       const DLTensor* const* inputs, size_t count,
                                       const scriptoptim_named_tensor** outputs, size_t* output_count) {
  thread_local Lent lent;
  return with_job(job, [&](Optimizer& self) {
    run_in_mode(self, mode, batch_for(self, inputs, count, false), [&](const c10::IValue& output) {
      Outputs found = named_outputs(output);
      // A copy, since an output may be a view of a parameter.
      for (auto& [name, tensor] : found)
        tensor = tensor.detach().to_dense().cpu().resolve_conj().clone(at::MemoryFormat::Contiguous);
      lent.hand_out(std::move(found), outputs, output_count);
    });
  });
}

scriptoptim_status scriptoptim_export(scriptoptim_optimizer* job, const char* path, int trainable,
                                      const scriptoptim_prefix* prefixes, size_t prefix_count) {
  return with_job(job, [&](Optimizer& self) {
    std::vector<Renaming> renamings;
    for (const auto& [from, to] : array(prefixes, prefix_count, "prefixes"))
      renamings.push_back({given(from, "a prefix's from"), given(to, "a prefix's to")});
    job->check_health(given(path, "the path"));
    if (std::error_code none; std::filesystem::equivalent(path, job->loaded_from, none))
      throw Error(c10::str("cannot export to ", path, ", which is the job"));
    export_weights(self, path, trainable != 0, renamings);
  });
}

}  // extern "C"
}  // namespace scriptoptim::from_c
