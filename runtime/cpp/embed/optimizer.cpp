#include "embed/optimizer.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>

#include "embed/archive.h"
#include "embed/binding.h"
#include "embed/engine.h"
#include "embed/fingerprint.h"
#include "embed/gpu_backend.h"
#include "embed/gradients.h"
#include "embed/kernel_file.h"
#include "embed/libtorch_version.h"
#include "embed/message.h"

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

std::vector<at::Tensor> grads_of(std::vector<at::Tensor> params) {
  for (at::Tensor& entry : params) entry = at::Tensor(entry.grad());
  return params;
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

void attach_sleeping_lock(const torch::jit::Module& owner) {
  torch::jit::Stack stack{owner._ivalue()};
  c10::Dispatcher::singleton().findSchemaOrThrow("scriptoptim::attach_mutex", "").callBoxed(stack);
}

}  // namespace

// What copies of an Optimizer have in common, besides the module.
struct Optimizer::Shared {
  // Whether its tensors are still those of the file.
  bool as_loaded = true;
  // Whether it is a job with an application's parameters and the file's buffers.
  bool lacks_buffers = false;
  std::atomic<bool> warned_of_no_gradients = false;
};

Optimizer::Optimizer(const std::string& path, const LoadOptions& options)
    : Optimizer(load(path, options.device), options.kernel, path) {}

Optimizer::Optimizer(torch::jit::Module module, Kernel kernel, const std::string& title)
    : module_(std::move(module)), shared_(std::make_shared<Shared>()) {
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
  if (kernel_ == "native") std::ranges::for_each(engine.lock_owners(), attach_sleeping_lock);
}

void Optimizer::bind(const std::vector<at::Tensor>& params) {
  const std::vector<at::Tensor> old = this->params();
  call("bind", {params});
  if (std::ranges::equal(old, params, same_tensor)) return;
  tie_overlapping(module_);
  shared_->as_loaded = false;
  if (!is_job()) return keep_buffers(module_, {});
  const NamedTensors own = detail::named(module_.named_parameters());
  const auto is_own = [&](const at::Tensor& param) {
    return std::ranges::any_of(own.tensors, std::bind_front(same_tensor, param));
  };
  shared_->lacks_buffers = !buffers_of(module_).tensors.empty() && !std::ranges::all_of(params, is_own);
  replace_in_model(module_, old, params);
}

void Optimizer::bind_model(const detail::ModelTensors& model) {
  const std::vector<at::Tensor> old = params(),
                                fresh = in_order_of(Engine(module_).param_names(), model.params);
  const NamedTensors saved = buffers_of(module_);
  const auto buffers = counterparts(saved, model.buffers);
  const bool as_loaded = shared_->as_loaded;
  bind(fresh);
  if (buffers && !buffers->empty() && as_loaded && steps() > 0 &&
      std::ranges::equal(old, fresh, &at::Tensor::equal)) {
    // The application has copied the parameters in to resume, and the buffers belong with them.
    with_plain_errors([&] { copy_values(saved.tensors, *buffers); });
  }
  if (!is_job()) return keep_buffers(module_, model.buffers);
  if (!buffers) return;
  replace_in_model(module_, saved.tensors, *buffers);
  shared_->lacks_buffers = false;
}

void Optimizer::restore_model(const detail::ModelTensors& model) const {
  const NamedTensors params{Engine(module_).param_names(), this->params()}, buffers = buffers_of(module_);
  const auto own_params = counterparts(params, model.params),
             own_buffers = counterparts(buffers, model.buffers);
  const std::string differ = " differ from the artifact's in number, shape or dtype";
  if (!own_params) throw Error("cannot resume: the model's parameters" + differ);
  // Before its first step, an optimizer has met no model whose buffers it could hold.
  if (!own_buffers && !(buffers.tensors.empty() && steps() == 0)) {
    throw Error(c10::str("cannot resume: the model's ", model.buffers.tensors.size(), " buffers", differ,
                         "; it holds ", buffers.tensors.size()));
  }
  with_plain_errors([&] {
    copy_values(params.tensors, *own_params);
    if (own_buffers) copy_values(buffers.tensors, *own_buffers);
  });
}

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

bool Optimizer::step() {
  const std::vector<at::Tensor> grads = grads_of(params());
  if (std::ranges::none_of(grads, &at::Tensor::defined) && !shared_->warned_of_no_gradients.exchange(true)) {
    TORCH_WARN(
        "scriptoptim: no parameter has a gradient, so step() changes none; call bind(model) and backward() "
        "first");
  }
  return step(grads);
}

bool Optimizer::step(const std::vector<at::Tensor>& grads) {
  return call("step", {optional_tensors(grads)}).toBool();
}

double Optimizer::step_closure(const std::function<at::Tensor()>& closure) {
  return step_by_evaluations(*this, [&] {
    const at::AutoGradMode with_grad(true);
    const at::Tensor loss = closure();
    const double value = with_plain_errors([&] { return loss.item<double>(); }, "the closure gave no loss: ");
    return std::pair(value, grads_of(params()));
  });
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
  return with_plain_errors([&] { return (*found)(std::move(arguments)); });
}

void Optimizer::save(const std::string& path) const {
  if (shared_->lacks_buffers) {
    throw Error("cannot save " + path +
                ": the job's model has buffers, which were not bound with its parameters; "
                "bind() a model that has the same buffers");
  }
  with_plain_errors([&] { write_archive(module_, path); });
}

}  // namespace scriptoptim
