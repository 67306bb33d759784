#include "embed/binding.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <sstream>
#include <tuple>
#include <unordered_map>

#include "embed/engine.h"
#include "native/overlap.h"

namespace scriptoptim {
namespace {

// A stored format: the keys of host_state that hold a bound model's buffers, and its names as lines of text.
constexpr std::string_view kBufferPrefix = "buffers.";
constexpr char kNamesKey[] = "bound_names";

using Replacements = std::unordered_map<const c10::TensorImpl*, at::Tensor>;

c10::IValue replaced(const c10::IValue& value, const Replacements& replacements) {
  if (value.isTensor()) {
    const auto found = replacements.find(value.unsafeToTensorImpl());
    return found == replacements.end() ? value : found->second;
  }
  // A recurrent layer holds its weights a second time, in a list.
  if (value.isList()) {
    const c10::impl::GenericList list = value.toList();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, replaced(list.get(i), replacements));
  }
  return value;
}

bool has_no_names(const std::vector<std::string>& names) {
  return std::ranges::all_of(names, &std::string::empty);
}

NamedTensors model_params_of(const torch::jit::Module& artifact) {
  if (!artifact.hasattr("model")) return {};
  return detail::named(artifact.attr("model").toModule().named_parameters());
}

// Empty for a tensor that `model` lacks.
std::vector<std::string> names_in(const NamedTensors& model, const std::vector<at::Tensor>& tensors) {
  std::unordered_map<const c10::TensorImpl*, std::string> known;
  for (size_t i = 0; i < model.names.size(); ++i)
    known.emplace(model.tensors[i].unsafeGetTensorImpl(), model.names[i]);
  std::vector<std::string> names;
  for (const at::Tensor& tensor : tensors) names.push_back(known[tensor.unsafeGetTensorImpl()]);
  return names;
}

}  // namespace

NamedTensors params_of(const torch::jit::Module& artifact) {
  const Engine engine(artifact);
  NamedTensors params{engine.param_names(), engine.params()};
  if (!has_no_names(params.names)) return params;
  params.names = names_in(model_params_of(artifact), params.tensors);
  if (const c10::impl::GenericDict state = host_state(artifact); state.contains(kNamesKey)) {
    const at::Tensor text = state.at(kNamesKey).toTensor().cpu().contiguous();
    std::istringstream lines(std::string(static_cast<const char*>(text.const_data_ptr()), text.nbytes()));
    for (std::string& name : params.names) std::getline(lines, name);
  }
  return params;
}

NamedTensors frozen_params_of(const torch::jit::Module& artifact) {
  return distinct(model_params_of(artifact), Engine(artifact).params());
}

void keep_names(const torch::jit::Module& optimizer, const NamedTensors& model) {
  const Engine engine(optimizer);
  const std::vector<std::string> names = names_in(model, engine.params());
  if (!has_no_names(engine.param_names()) || has_no_names(names)) return;
  const std::string text = c10::Join("\n", names);
  const std::vector<uint8_t> bytes(text.begin(), text.end());
  host_state(optimizer).insert_or_assign(kNamesKey, at::tensor(bytes, at::dtype(at::kByte)));
}

NamedTensors buffers_of(const torch::jit::Module& artifact) {
  if (artifact.hasattr("model")) return detail::named(artifact.attr("model").toModule().named_buffers());
  NamedTensors buffers;
  for (const auto& entry : host_state(artifact)) {
    const std::string& key = entry.key().toStringRef();
    if (!key.starts_with(kBufferPrefix)) continue;
    buffers.names.push_back(key.substr(kBufferPrefix.size()));
    buffers.tensors.push_back(entry.value().toTensor());
  }
  return buffers;
}

void keep_buffers(const torch::jit::Module& optimizer, const NamedTensors& buffers) {
  const c10::impl::GenericDict state = host_state(optimizer);
  const std::string prefix(kBufferPrefix);
  for (const std::string& name : buffers_of(optimizer).names) std::ignore = state.erase(prefix + name);
  for (size_t i = 0; i < buffers.names.size(); ++i)
    state.insert(prefix + buffers.names[i], buffers.tensors[i]);
}

void tie_overlapping(const torch::jit::Module& artifact) {
  const Engine engine(artifact);
  const std::vector<at::Tensor> params = engine.params();
  std::vector<native::Span> spans;
  for (size_t index = 0; index < params.size(); ++index) {
    const at::Tensor& param = params[index];
    if (param.layout() != at::kStrided || param.is_meta() || param.numel() == 0) continue;
    int64_t last = 0;
    for (int64_t dim = 0; dim < param.dim(); ++dim) last += (param.size(dim) - 1) * param.stride(dim);
    spans.emplace_back(param.const_data_ptr(), (last + 1) * param.element_size(), index);
  }
  engine.tie(native::overlapping(std::move(spans)));
}

void replace_in_model(const torch::jit::Module& job, const std::vector<at::Tensor>& old,
                      const std::vector<at::Tensor>& fresh) {
  Replacements replacements;
  for (size_t i = 0; i < old.size(); ++i) replacements.emplace(old[i].unsafeGetTensorImpl(), fresh[i]);
  for (const char* part : {"model", "criterion"}) {
    for (const torch::jit::Module& module : job.attr(part).toModule().modules()) {
      const auto object = module._ivalue();
      for (size_t slot = 0; slot < object->slots().size(); ++slot)
        object->setSlot(slot, replaced(object->getSlot(slot), replacements));
    }
  }
}

}  // namespace scriptoptim
