#pragma once

#include <memory>

#include "embed/optimizer.h"
#include "job/calls.h"
#include "job/dry_run.h"

namespace scriptoptim {

// A job's model as it is to be deployed: in evaluation mode, and at the averaged weights if its rule keeps
// any. Once this is gone, the job is as it was, to the bit.
class Inference {
 public:
  explicit Inference(Optimizer& job);
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference();

  // `inputs` has no target.
  c10::IValue forward(std::span<const at::Tensor> inputs) const;
  at::Tensor loss(const Batch& batch) const;

 private:
  const Optimizer& job_;
  const DryRun dry_run_;
  const std::unique_ptr<torch::jit::Function> traced_;
  // Parameters, and the values that training goes on from.
  std::vector<std::pair<at::Tensor, at::Tensor>> set_aside_;
};

}  // namespace scriptoptim
