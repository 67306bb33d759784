#include "job/model_state.h"

#include <map>

namespace scriptoptim {
namespace {

// Only the norms write to a buffer without raising its version, and their statistics are smaller than this.
constexpr int64_t kElementsToTrust = 1 << 18;

}  // namespace

ModelState::ModelState(const torch::jit::Module& job) {
  for (const char* part : {"model", "criterion"}) {
    for (const torch::jit::Module& module : job.attr(part).toModule().modules()) {
      const auto object = module._ivalue();
      for (size_t slot = 0; slot < object->slots().size(); ++slot) {
        if (!object->type()->is_parameter(slot) && !object->getSlot(slot).isModule())
          attributes_.push_back({object, slot});
      }
    }
  }
  refresh();
}

void ModelState::refresh() {
  // A tensor that two modules share stays one.
  std::map<const c10::TensorImpl*, c10::IValue> copies;
  for (auto& [object, slot, original, copy, version] : attributes_) {
    const c10::IValue& value = object->getSlot(slot);
    if (value.isTensor() && value.toTensor().defined() && !value.toTensor().requires_grad()) {
      const at::Tensor& tensor = value.toTensor();
      c10::IValue& shared = copies[tensor.unsafeGetTensorImpl()];
      const bool as_it_was =
          tensor.numel() >= kElementsToTrust && value.is(original) && tensor._version() == version;
      if (shared.isNone()) shared = as_it_was ? copy : tensor.clone();
      copy = shared;
      version = tensor._version();
    } else {
      copy = value.isList()          ? value.toList().copy()
             : value.isGenericDict() ? value.toGenericDict().copy()
                                     : value;
    }
    original = value;
  }
}

void ModelState::put_copies() {
  for (const Attribute& each : attributes_) each.object->setSlot(each.slot, each.copy);
}

void ModelState::put_originals() {
  for (const Attribute& each : attributes_) each.object->setSlot(each.slot, each.original);
}

}  // namespace scriptoptim
