#include "job/health.h"

#include <set>

#include "common/finite.h"
#include "embed/binding.h"
#include "embed/engine.h"

namespace scriptoptim {
namespace {

struct Fault {
  // A parameter and its state are one owner.
  std::string owner;
  std::string tensor;
  Health::Values values;
};

// The last two 8-bit codes of either sign stand for infinity and NaN. See scripted/state/codes.py.
bool is_finite_state(const c10::impl::GenericDict& state, const std::string& name) {
  const at::Tensor tensor = state.at(name).toTensor();
  const bool is_signed = tensor.scalar_type() == at::kChar;
  const bool coded = (is_signed || tensor.scalar_type() == at::kByte) && state.contains(name + "_scale");
  if (!coded || tensor.numel() == 0) return is_finite(tensor);
  return tensor.view(at::kByte).max().item<int>() < 254 && (!is_signed || tensor.max().item<int>() < 126);
}

std::vector<Fault> faults_of(const torch::jit::Module& artifact) {
  std::vector<Fault> faults;
  std::set<const c10::TensorImpl*> seen;
  const auto examine = [&](const at::Tensor& tensor, const std::string& owner) {
    if (!tensor.defined() || !seen.insert(tensor.unsafeGetTensorImpl()).second || is_finite(tensor)) return;
    const bool has_nan = tensor.layout() != at::kStrided || tensor.isnan().any().item<bool>();
    faults.push_back({owner, owner, has_nan ? Health::Values::NaN : Health::Values::Infinite});
  };
  const Engine engine(artifact);
  const std::vector<at::Tensor> params = engine.params();
  const std::vector<std::string> names = engine.param_names();
  const c10::impl::GenericList state = engine.states();
  for (size_t i = 0; i < params.size(); ++i) {
    const std::string owner = c10::str("parameter ", i, names[i].empty() ? "" : " (" + names[i] + ")");
    examine(params[i], owner);
    const c10::impl::GenericDict own = state.get(i).toGenericDict();
    for (const auto& entry : own) {
      // The state of a parameter that holds -inf may well hold NaN.
      if (const std::string& key = entry.key().toStringRef(); !is_finite_state(own, key))
        faults.push_back({owner, "the state '" + key + "' of " + owner, Health::Values::Infinite});
    }
  }
  const NamedTensors buffers = buffers_of(artifact);
  for (size_t i = 0; i < buffers.tensors.size(); ++i)
    examine(buffers.tensors[i], "the buffer " + buffers.names[i]);
  // A forward pass may also write to a frozen parameter, a plain attribute or a buffer of the loss.
  for (const std::string part : {"model", "criterion"}) {
    if (!artifact.hasattr(part)) continue;
    for (const auto& [name, value] : artifact.attr(part).toModule().named_attributes()) {
      if (value.isTensor()) examine(value.toTensor(), "the tensor " + part + "." + name);
    }
  }
  return faults;
}

}  // namespace

Health::Health(const torch::jit::Module& at_start) {
  for (const Fault& fault : faults_of(at_start))
    at_start_[fault.owner] = std::max(at_start_[fault.owner], fault.values);
}

void Health::check(const torch::jit::Module& artifact) const {
  for (const Fault& fault : faults_of(artifact)) {
    if (!at_start_.contains(fault.owner) || fault.values > at_start_.at(fault.owner))
      throw std::runtime_error(fault.tensor + " is NaN or infinite");
  }
}

std::string Health::first_nan() const {
  for (const auto& [owner, values] : at_start_) {
    if (values == Values::NaN) return owner;
  }
  return "";
}

}  // namespace scriptoptim
