#include "embed/binding.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "embed/engine.h"
#include "native/overlap.h"

namespace scriptoptim {
namespace {

// A stored format: the keys of host_state that hold a bound model's buffers.
constexpr std::string_view kBufferPrefix = "buffers.";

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

}  // namespace

std::vector<at::Tensor> in_order_of(const std::vector<std::string>& names, const NamedTensors& given) {
  std::unordered_map<std::string, at::Tensor> unused;
  for (size_t i = 0; i < given.names.size(); ++i) unused.emplace(given.names[i], given.tensors[i]);
  std::vector<at::Tensor> ordered;
  for (const std::string& name : names) {
    const auto entry = unused.extract(name);
    if (!entry) return given.tensors;
    ordered.push_back(entry.mapped());
  }
  return ordered.size() == given.tensors.size() ? ordered : given.tensors;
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

std::optional<std::vector<at::Tensor>> counterparts(const NamedTensors& saved, const NamedTensors& given) {
  const auto alike = [](const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes() && a.scalar_type() == b.scalar_type();
  };
  std::vector<at::Tensor> ordered = in_order_of(saved.names, given);
  return std::ranges::equal(saved.tensors, ordered, alike) ? std::optional(std::move(ordered)) : std::nullopt;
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
