#pragma once

#include <torch/csrc/jit/api/module.h>

#include <vector>

namespace scriptoptim {

// While one lives, a job's model may run and leave no trace: afterwards its mode, buffers and other
// attributes are as they were.
class DryRun {
 public:
  enum class Mode { Training, Evaluation };

  // Gradients stay on for training, since a loss may take some itself, as a gradient penalty does.
  DryRun(torch::jit::Module& job, Mode mode) : grad_mode_(mode == Mode::Training) {
    for (torch::jit::Module part : job.children()) {
      if (part._ivalue() == job.attr("engine").toObject()) continue;
      for (const torch::jit::Module& module : part.modules()) set_aside(module._ivalue());
      if (mode == Mode::Evaluation) part.eval();
    }
  }
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun() {
    // In reverse, since a module that is used twice was set aside twice.
    for (auto kept = kept_.rbegin(); kept != kept_.rend(); ++kept)
      kept->object->setSlot(kept->slot, kept->value);
  }

 private:
  struct Kept {
    c10::intrusive_ptr<c10::ivalue::Object> object;
    size_t slot;
    c10::IValue value;
  };

  void set_aside(const c10::intrusive_ptr<c10::ivalue::Object>& object) {
    for (size_t slot = 0; slot < object->slots().size(); ++slot) {
      const c10::IValue value = object->getSlot(slot);
      kept_.push_back({object, slot, value});
      if (value.isTensor() && !object->type()->is_parameter(slot) && !value.toTensor().requires_grad()) {
        object->setSlot(slot, value.toTensor().clone());
      }
    }
  }

  const at::AutoGradMode grad_mode_;
  std::vector<Kept> kept_;
};

}  // namespace scriptoptim
