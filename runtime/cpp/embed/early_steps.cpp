#include "embed/early_steps.h"

#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <utility>

#include "embed/optimizer.h"
#include "native/native.h"

namespace scriptoptim {
struct EarlySteps::Hook : torch::autograd::PostAccumulateGradHook {
  Hook(std::weak_ptr<EarlySteps> owner, bool is_large) : owner(std::move(owner)), is_large(is_large) {}

  void operator()(const at::Tensor& param) override {
    if (const auto steps = owner.lock()) steps->on_gradient(param, is_large);
  }

  std::weak_ptr<EarlySteps> owner;
  bool is_large;
};

EarlySteps::EarlySteps(const Engine& engine, Step step, bool steps_rest)
    : engine_(engine), params_(engine.params()), step_(std::move(step)), steps_rest_(steps_rest) {}

std::shared_ptr<EarlySteps> EarlySteps::start(const Engine& engine, Step step, bool steps_rest) {
  const std::vector<int64_t> sizes = engine.early_sizes();
  std::shared_ptr<EarlySteps> steps(new EarlySteps(engine, std::move(step), steps_rest));
  for (size_t i = 0; i < sizes.size(); ++i) {
    const at::Tensor& param = steps->params_[i];
    torch::autograd::impl::set_post_acc_grad_hooks(param,
                                                   std::make_unique<Hook>(steps, param.numel() >= sizes[i]));
  }
  return steps;
}

void EarlySteps::accumulate(bool on) {
  const std::lock_guard lock(mutex_);
  accumulating_ += on ? 1 : -1;
}

void EarlySteps::end() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(task_, -1) >= 0) native::recycle(false, /*keeps=*/true);
  for (const at::Tensor& param : params_) param.mutable_grad().reset();
}

void EarlySteps::on_gradient(const at::Tensor& param, bool is_large) {
  const std::lock_guard lock(mutex_);
  if (const int task = torch::autograd::get_current_graph_task_id(); task != task_) {
    if (engine_.has_stepped_early()) {
      param.mutable_grad().reset();
      throw Error(
          "with in_backward, the last backward has stepped the parameters: call step() before the next, or "
          "add up gradients within accumulating()");
    }
    if (accumulating_ > 0) return;
    task_ = task;
    native::recycle(true, /*keeps=*/true);
    if (steps_rest_) {
      torch::autograd::Engine::get_default_engine().queue_callback([self = shared_from_this()] {
        const std::lock_guard lock(self->mutex_);
        self->step();
      });
    }
  }
  if (is_large) step(param);
}

void EarlySteps::step(const at::Tensor& only) {
  std::vector<at::Tensor> grads(params_.size());
  const auto is_chosen = [&](const at::Tensor& param) { return !only.defined() || param.is_same(only); };
  for (size_t i = 0; i < grads.size(); ++i) {
    if (is_chosen(params_[i])) grads[i] = params_[i].grad();
  }
  if (std::ranges::none_of(grads, &at::Tensor::defined)) return;
  step_(std::move(grads));
  for (const at::Tensor& param : params_) {
    if (is_chosen(param)) param.mutable_grad().reset();
  }
}

}  // namespace scriptoptim
