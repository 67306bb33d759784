#include "server/health.h"

#include "common/finite.h"
#include "embed/binding.h"
#include "embed/engine.h"

namespace scriptoptim::server {
namespace {

struct Fault {
  // A parameter and its state are one owner.
  std::string owner;
  std::string tensor;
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
  const Engine engine(artifact);
  const std::vector<at::Tensor> params = engine.params();
  const std::vector<std::string> names = engine.param_names();
  const c10::impl::GenericList state = engine.states();
  for (size_t i = 0; i < params.size(); ++i) {
    const std::string owner = c10::str("parameter ", i, names[i].empty() ? "" : " (" + names[i] + ")");
    if (!is_finite(params[i])) faults.push_back({owner, owner});
    const c10::impl::GenericDict own = state.get(i).toGenericDict();
    for (const auto& entry : own) {
      if (!is_finite_state(own, entry.key().toStringRef()))
        faults.push_back({owner, "the state '" + entry.key().toStringRef() + "' of " + owner});
    }
  }
  const NamedTensors buffers = buffers_of(artifact);
  for (size_t i = 0; i < buffers.tensors.size(); ++i) {
    const std::string owner = "the buffer " + buffers.names[i];
    if (!is_finite(buffers.tensors[i])) faults.push_back({owner, owner});
  }
  return faults;
}

}  // namespace

Health::Health(const torch::jit::Module& at_start) {
  for (const Fault& fault : faults_of(at_start)) exempt_.insert(fault.owner);
}

void Health::check(const torch::jit::Module& artifact) const {
  for (const Fault& fault : faults_of(artifact)) {
    if (!exempt_.contains(fault.owner)) throw std::runtime_error(fault.tensor + " is NaN or infinite");
  }
}

}  // namespace scriptoptim::server
