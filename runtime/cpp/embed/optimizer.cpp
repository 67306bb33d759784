#include "embed/optimizer.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>

#include "embed/archive.h"
#include "embed/binding.h"
#include "embed/early_steps.h"
#include "embed/engine.h"
#include "embed/fingerprint.h"
#include "embed/gpu_backend.h"
#include "embed/gradients.h"
#include "embed/kernel_file.h"
#include "embed/libtorch_version.h"
#include "embed/message.h"
#include "embed/save_gate.h"

namespace scriptoptim {
namespace {

constexpr int64_t kFormat = 3;

torch::jit::Module load(const std::string& path, std::optional<c10::Device> device) {
  check_libtorch();
  const std::string advice = "; save it with scriptoptim.save";
  if (!with_plain_errors([&] { return holds_script(*open_archive(path)); })) {
    throw Error(path + " was written by torch.save and is not an artifact" + advice);
  }
  if (device && !device->is_cpu()) load_gpu_backend();
  auto module =
      with_plain_errors([&] { return torch::jit::load(path, device); }, "cannot load " + path + ": ");
  const c10::IValue format = module.attr("format", c10::IValue());
  if (format.isInt() && format.toInt() > kFormat && module.find_method("describe")) {
    throw Error(c10::str(path, " has format ", format.toInt(), ", but this scriptoptim reads up to format ",
                         kFormat, "; upgrade it"));
  }
  if (!format.isInt() || !module.hasattr("host_state")) {
    throw Error(path + " is a plain TorchScript model, with no optimizer" + advice +
                "(opt, path, model=model)");
  }
  return module;
}

Kernel resolve(Kernel kernel) {
  const char* variable = std::getenv("SCRIPTOPTIM_KERNEL");
  const std::string choice = variable ? variable : "";
  if (kernel != Kernel::Auto || choice.empty() || choice == "auto") return kernel;
  if (choice == "native") return Kernel::Native;
  if (choice == "portable") return Kernel::Portable;
  throw Error("SCRIPTOPTIM_KERNEL is '" + choice + "', but must be auto, native or portable");
}

bool same_tensor(const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); }

// Unlike parameters, buffers are saved all or none.
std::vector<at::Tensor> own_buffers(const NamedTensors& saved, const NamedTensors& model) {
  if (const size_t count = distinct(model).tensors.size(); count != saved.tensors.size()) {
    throw Error(c10::str("the model's ", count, " buffers differ from the artifact's in number; it holds ",
                         saved.tensors.size()));
  }
  return counterparts(saved, model, "buffer");
}

// A model may be no more than the part that is stepped, or a job's model that part of the application's.
std::vector<at::Tensor> own_frozen(const NamedTensors& saved, const NamedTensors& rest_of_model) {
  if (saved.tensors.empty() || rest_of_model.tensors.empty()) return saved.tensors;
  return counterparts(saved, rest_of_model, "frozen parameter");
}

void copy_values(const std::vector<at::Tensor>& from, const std::vector<at::Tensor>& to) {
  const at::NoGradGuard no_grad;
  for (size_t i = 0; i < from.size(); ++i) to[i].copy_(from[i]);
}

void attach_native(const torch::jit::Module& part, const std::vector<at::Tensor>& params, native::Gpu gpu) {
  if (!params.empty() && std::ranges::none_of(params, &at::Tensor::is_cpu)) {
    if (std::ranges::none_of(params, &at::Tensor::is_cuda))
      throw Error("it runs on the CPU and CUDA, and the parameters are on " + params.front().device().str());
    if (gpu == native::Gpu::kNever)
      throw Error("the CUDA kernel has never run on a real GPU; to try it, ask for it");
  }
  attach_best_kernel(part._ivalue(), fingerprint(part), gpu);
}

}  // namespace

// What copies of an Optimizer have in common, besides the module.
struct Optimizer::Shared {
  // Whether its tensors are still those of the file.
  bool as_loaded = true;
  std::atomic<bool> bound = true;
  // Why a job's model is part the application's and part the file's. Empty if it is not.
  std::string mixed;
  // The bound model if it is scripted, and its buffers as they were last seen.
  std::optional<torch::jit::Module> script;
  NamedTensors buffers;
  SaveGate gate;
  std::shared_ptr<EarlySteps> early;
};

Optimizer::Optimizer(const std::string& path, const LoadOptions& options)
    : Optimizer(load(path, options.device), options.kernel, path) {
  shared_->bound = false;
}

Optimizer::Optimizer(torch::jit::Module module, Kernel kernel, const std::string& title)
    : module_(std::move(module)), shared_(std::make_shared<Shared>()) {
  hook_params();
  const Kernel wanted = resolve(kernel);
  if (wanted == Kernel::Portable) return;
  const Engine engine(module_);
  const std::vector<torch::jit::Module> parts = engine.parts();
  const native::Gpu gpu = wanted == Kernel::Native     ? native::Gpu::kRequired
                          : engine.needs_cuda_kernel() ? native::Gpu::kIfPossible
                                                       : native::Gpu::kNever;
  for (size_t place = 0; place < parts.size(); ++place) {
    try {
      attach_native(parts[place], engine.params(), gpu);
      kernel_ = "native";
    } catch (const std::exception& error) {
      if (!fallback_reason_.empty()) continue;
      const std::string whose =
          parts.size() == 1 ? title : "the " + engine.rule_names()[place] + " of " + title;
      fallback_reason_ = "no native kernel for " + whose + ": " + message_of(error);
    }
  }
  if (kernel_ != "native" && wanted == Kernel::Native) throw Error(fallback_reason_);
  if (kernel_ != "native") return;
  for (const torch::jit::Module& owner : engine.lock_owners()) native::attach_mutex(owner._ivalue());
}

void Optimizer::hook_params() {
  const Engine engine(module_);
  if (!engine.in_backward()) return;
  const auto step = [engine, &gate = shared_->gate](const std::vector<at::Tensor>& grads) {
    const SaveGate::Call call(gate);
    with_plain_errors([&] { engine.step_early(optional_tensors(grads)); });
  };
  shared_->early = with_plain_errors([&] { return EarlySteps::start(engine, step, /*steps_rest=*/true); });
}

void Optimizer::accumulating(const std::function<void()>& work) {
  const std::shared_ptr<EarlySteps> early = shared_->early;
  if (!early) return work();
  early->accumulate(true);
  const auto stop = c10::make_scope_exit([&] { early->accumulate(false); });
  work();
}

void Optimizer::bind(const std::vector<at::Tensor>& params) {
  const SaveGate::Call whole(shared_->gate);
  const std::vector<at::Tensor> old = this->params();
  call("bind", {params});
  shared_->bound = true;
  if (std::ranges::equal(old, params, same_tensor)) return;
  tie_overlapping(module_);
  hook_params();
  shared_->as_loaded = false;
  shared_->script.reset();
  if (!is_job()) return keep_buffers(module_, {});
  const NamedTensors own = detail::named(module_.named_parameters());
  const auto is_own = [&](const at::Tensor& param) {
    return std::ranges::any_of(own.tensors, std::bind_front(same_tensor, param));
  };
  const bool lacks_buffers = !buffers_of(module_).tensors.empty() && !std::ranges::all_of(params, is_own);
  shared_->mixed =
      lacks_buffers ? "the job's model has buffers, which were not bound with its parameters" : "";
  replace_in_model(module_, old, params);
}

void Optimizer::bind_model(const detail::ModelTensors& model) {
  const SaveGate::Call whole(shared_->gate);
  const NamedTensors old = params_of(module_), frozen = frozen_params_of(module_),
                     saved = distinct(buffers_of(module_));
  const std::vector<at::Tensor> fresh = counterparts(old, model.params, "parameter");
  // With other buffers or frozen parameters a job can still step, and only not be saved.
  std::vector<at::Tensor> buffers, kept;
  std::string mismatch;
  try {
    if (!saved.tensors.empty()) buffers = own_buffers(saved, model.buffers);
    kept = own_frozen(frozen, distinct(model.params, fresh));
  } catch (const Error& error) {
    mismatch = error.what();
  }
  const bool as_loaded = shared_->as_loaded;
  bind(fresh);
  if (!buffers.empty() && as_loaded && steps() > 0 &&
      std::ranges::equal(old.tensors, fresh, &at::Tensor::equal)) {
    // The application has copied the parameters in to resume, and the buffers belong with them.
    with_plain_errors([&] { copy_values(saved.tensors, buffers); });
  }
  shared_->script = model.script;
  shared_->buffers = model.buffers;
  if (!is_job()) {
    keep_names(module_, model.params);
    return keep_buffers(module_, model.buffers);
  }
  shared_->mixed = mismatch;
  if (!mismatch.empty()) return;
  replace_in_model(module_, saved.tensors, buffers);
  replace_in_model(module_, frozen.tensors, kept);
}

void Optimizer::restore_model(const detail::ModelTensors& model) const {
  const NamedTensors params = params_of(module_), frozen = frozen_params_of(module_),
                     buffers = distinct(buffers_of(module_));
  const auto restore = [&] {
    const std::vector<at::Tensor> stepped = counterparts(params, model.params, "parameter"),
                                  kept = own_frozen(frozen, distinct(model.params, stepped));
    // Before its first step, an optimizer has met no model whose buffers it could hold.
    if (!buffers.tensors.empty() || steps() > 0)
      copy_values(buffers.tensors, own_buffers(buffers, model.buffers));
    copy_values(params.tensors, stepped);
    copy_values(frozen.tensors, kept);
  };
  with_plain_errors(restore, "cannot resume: ");
}

void Optimizer::resume(const std::vector<at::Tensor>& params) {
  const detail::ModelTensors tensors{{{}, params}, {}};
  restore_model(tensors);
  bind_model(tensors);
}

// `self.average = 0.9 * self.average + ...` leaves the tensor that was bound behind.
void Optimizer::follow_buffers() const {
  if (!shared_->script) return;
  const NamedTensors now = detail::named(shared_->script->named_buffers());
  if (!is_job()) return keep_buffers(module_, now);
  if (now.names != shared_->buffers.names) throw Error("the bound model has gained or lost a buffer");
  replace_in_model(module_, std::exchange(shared_->buffers, now).tensors, now.tensors);
}

bool Optimizer::is_bound() const { return shared_->bound; }

std::vector<at::Tensor> Optimizer::params() const { return call("params").toTensorVector(); }

// Format 1 lacks the next three methods, and has no rule that keeps an average.

std::vector<at::Tensor> Optimizer::eval_params() const {
  return module_.find_method("eval_params") ? call("eval_params").toTensorVector() : params();
}

void Optimizer::use_average(bool on) {
  if (module_.find_method("use_average")) call("use_average", {on});
}

std::optional<double> Optimizer::grad_norm() const {
  const c10::IValue norm = module_.find_method("grad_norm") ? call("grad_norm") : c10::IValue();
  return norm.isNone() ? std::nullopt : std::optional(norm.toTensor().item<double>());
}

void Optimizer::report(double metric) { call("report", {metric}); }

std::vector<at::Tensor> Optimizer::own_grads() const {
  std::vector<at::Tensor> grads = params();
  for (at::Tensor& entry : grads) entry = at::Tensor(entry.grad());
  const bool has_stepped = shared_->early && Engine(module_).has_stepped_early();
  if (!is_bound() && !has_stepped && std::ranges::none_of(grads, &at::Tensor::defined)) {
    throw Error(
        "no parameter has a gradient, and they are still the file's own copy; call bind(model) or "
        "resume(model) "
        "first");
  }
  shared_->bound = true;
  return grads;
}

bool Optimizer::step() { return step(own_grads()); }

bool Optimizer::step(const std::vector<at::Tensor>& grads) {
  const bool stepped = call("step", {optional_tensors(grads)}).toBool();
  if (shared_->early) shared_->early->end();
  return stepped;
}

double Optimizer::step_closure(const std::function<at::Tensor()>& closure) {
  return step_evaluating([&] {
    const at::AutoGradMode with_grad(true);
    const at::Tensor loss = closure();
    const double value = with_plain_errors([&] { return loss.item<double>(); }, "the closure gave no loss: ");
    return Evaluation(value, own_grads());
  });
}

double Optimizer::step_evaluating(const std::function<Evaluation()>& evaluate) {
  const Evaluation first = evaluate();
  const Engine engine(module_);
  if (!engine.searches()) {
    step(first.second);
    return first.first;
  }
  const SaveGate::Call whole(shared_->gate);
  const torch::jit::Method search = engine.module().get_method("_search");
  const auto again = [&](const Evaluation& at, bool is_first) {
    return with_plain_errors(
        [&] { return search({at.first, optional_tensors(at.second), is_first}).toBool(); });
  };
  for (bool more = again(first, true); more;) more = again(evaluate(), false);
  return first.first;
}

void Optimizer::zero_grad() {
  for (const at::Tensor& param : params()) param.mutable_grad().reset();
}

double Optimizer::get_option(int64_t group, const std::string& name) const {
  return call("get_option", {group, name}).toDouble();
}

void Optimizer::set_option(int64_t group, const std::string& name, double value) {
  call("set_option", {group, name, value});
}

std::string Optimizer::describe() const { return call("describe").toStringRef(); }

int64_t Optimizer::steps() const { return Engine(module_).steps(); }

bool Optimizer::is_job() const { return module_.find_method("train_step").has_value(); }

c10::IValue Optimizer::call(const std::string& method, std::vector<c10::IValue> arguments) const {
  const auto found = module_.find_method(method);
  if (!found)
    throw Error("the artifact has no method '" + method + "'" + (is_job() ? "" : ", and holds no model"));
  const SaveGate::Call call(shared_->gate);
  return with_plain_errors([&] { return (*found)(std::move(arguments)); });
}

void Optimizer::save(const std::string& path) const {
  const SaveGate::Save alone(shared_->gate);
  if (!shared_->mixed.empty())
    throw Error("cannot save " + path + ": " + shared_->mixed + "; bind() a model that is like the job's");
  with_plain_errors([&] { follow_buffers(); }, "cannot save " + path + ": ");
  with_plain_errors([&] { write_archive(module_, path); });
}

}  // namespace scriptoptim
