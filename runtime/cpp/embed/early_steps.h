// in_backward: steps each large parameter from a hook, as soon as its gradient is whole, and frees that.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "embed/engine.h"

namespace scriptoptim {

// Its hooks act for as long as it lives, or until another takes the parameters.
class EarlySteps : public std::enable_shared_from_this<EarlySteps> {
 public:
  // Gets a gradient or none for each parameter, and steps those with `Engine::step_early`.
  using Step = std::function<void(std::vector<at::Tensor>)>;

  // The small parameters are stepped when backward ends if `steps_rest`, and else keep their gradients.
  static std::shared_ptr<EarlySteps> start(const Engine& engine, Step step, bool steps_rest);

  void accumulate(bool on);
  // After the step that ends an iteration.
  void end();

 private:
  struct Hook;

  EarlySteps(const Engine& engine, Step step, bool steps_rest);

  void on_gradient(const at::Tensor& param, bool is_large);
  // Those that have a gradient: all, or only this one.
  void step(const at::Tensor& only = {});

  const Engine engine_;
  const std::vector<at::Tensor> params_;
  const Step step_;
  const bool steps_rest_;
  std::mutex mutex_;
  int accumulating_ = 0;
  // Autograd's number for the backward of this iteration.
  int task_ = -1;
};

}  // namespace scriptoptim
