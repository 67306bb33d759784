#pragma once

#include "job/model_state.h"

namespace scriptoptim {

// While one lives, a job's model may run and leave no trace: afterwards its mode, buffers and other
// attributes are as they were.
class DryRun {
 public:
  enum class Mode { Training, Evaluation };

  // Gradients stay on for training, since a loss may take some itself, as a gradient penalty does.
  DryRun(const torch::jit::Module& job, Mode mode) : grad_mode_(mode == Mode::Training), state_(job) {
    state_.put_copies();
    for (const char* part : {"model", "criterion"}) {
      if (mode == Mode::Evaluation) job.attr(part).toModule().eval();
    }
  }
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun() { state_.put_originals(); }

 private:
  const at::AutoGradMode grad_mode_;
  ModelState state_;
};

}  // namespace scriptoptim
