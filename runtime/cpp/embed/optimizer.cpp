#include "embed/optimizer.h"

#include <torch/csrc/jit/serialization/import.h>

#include <cstdlib>
#include <ostream>

#include "embed/archive.h"
#include "embed/atomic_file.h"
#include "embed/fingerprint.h"
#include "embed/kernel_file.h"
#include "embed/message.h"
#include "native/native.h"

namespace scriptoptim {
namespace {

constexpr int64_t kFormat = 1;

template <typename Action>
auto with_plain_errors(const Action& action, const std::string& prefix = "") {
  try {
    return action();
  } catch (const std::exception& error) {
    throw Error(prefix + message_of(error));
  }
}

torch::jit::Module load(const std::string& path, std::optional<c10::Device> device) {
  const std::string advice = "; save it with scriptoptim.save";
  if (!with_plain_errors([&] { return holds_script(*open_archive(path)); })) {
    throw Error(path + " was written by torch.save and is not an artifact" + advice);
  }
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

torch::jit::Module engine_of(const torch::jit::Module& module) {
  return module.hasattr("engine") ? module.attr("engine").toModule() : module;
}

void attach_native(const torch::jit::Module& engine, const std::vector<at::Tensor>& params) {
  if (!params.empty() && std::ranges::none_of(params, &at::Tensor::is_cpu)) {
    throw Error("it runs on the CPU, and the parameters are on " + params.front().device().str());
  }
  native::attach(engine._ivalue(), find_kernel(fingerprint(engine)));
}

}  // namespace

Optimizer::Optimizer(const std::string& path, const LoadOptions& options)
    : module_(load(path, options.device)) {
  const Kernel wanted = resolve(options.kernel);
  if (wanted == Kernel::Portable) return;
  try {
    attach_native(engine_of(module_), params());
    kernel_ = "native";
  } catch (const std::exception& error) {
    fallback_reason_ = "no native kernel for " + path + ": " + message_of(error);
    if (wanted == Kernel::Native) throw Error(fallback_reason_);
  }
}

void Optimizer::bind(const std::vector<at::Tensor>& params) { call("bind", {params}); }

std::vector<at::Tensor> Optimizer::params() const { return call("params").toTensorVector(); }

bool Optimizer::step() {
  std::vector<at::Tensor> grads = params();
  for (at::Tensor& entry : grads) entry = at::Tensor(entry.grad());
  return step(grads);
}

bool Optimizer::step(const std::vector<at::Tensor>& grads) {
  c10::impl::GenericList list(c10::OptionalType::ofTensor());
  list.reserve(grads.size());
  for (const at::Tensor& grad : grads) list.push_back(grad.defined() ? c10::IValue(grad) : c10::IValue());
  return call("step", {std::move(list)}).toBool();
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

int64_t Optimizer::steps() const {
  return engine_of(module_).attr("store").toObjectRef().getAttr("steps").toInt();
}

bool Optimizer::is_job() const { return module_.find_method("train_step").has_value(); }

c10::IValue Optimizer::call(const std::string& method, std::vector<c10::IValue> arguments) const {
  const auto found = module_.find_method(method);
  if (!found)
    throw Error("the artifact has no method '" + method + "'" + (is_job() ? "" : ", and holds no model"));
  return with_plain_errors([&] { return (*found)(std::move(arguments)); });
}

void Optimizer::save(const std::string& path) const {
  with_plain_errors([&] {
    AtomicFile file(path);
    std::ostream stream(&file);
    module_.save(stream);
    file.commit();
  });
}

}  // namespace scriptoptim
