// The server's part of one distributed autograd context.
//
// torch's own container holds every trainer's contexts in one table, so trainers' ids must never clash, and
// its engine yields no gradient at all unless every forward call gets a backward one. Here a context belongs
// to a connection and goes with it, and each call is differentiated alone.
#pragma once

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>

#include <atomic>
#include <unordered_map>

#include "server/packing.h"

namespace scriptoptim::server {

class Context {
 public:
  // How many exist in the process.
  static inline std::atomic<int> count = 0;

  explicit Context(const std::vector<at::Tensor>& params) : params_(params) {
    grads_.resize(params.size());
    ++count;
  }
  Context(const Context&) = delete;
  ~Context() { --count; }

  // `inputs` and `outputs` are the tensors of a call and of its answer that require grad, in order.
  void record(int64_t call, std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs) {
    calls_[call] = {std::move(inputs), std::move(outputs)};
  }

  // Adds to the parameters' gradients, and returns those of the call's inputs.
  std::vector<at::Tensor> backward(int64_t call, const std::vector<at::Tensor>& output_grads, bool retain) {
    const auto found = calls_.find(call);
    TORCH_CHECK(found != calls_.end(), "backward reached a forward call that this context does not hold");
    const auto& [inputs, outputs] = found->second;
    std::vector<at::Tensor> wanted = inputs;
    std::ranges::copy_if(params_, std::back_inserter(wanted), &at::Tensor::requires_grad);
    std::vector<at::Tensor> results =
        torch::autograd::grad(outputs, wanted, output_grads, retain, false, /*allow_unused=*/true);

    auto result = results.begin() + std::ssize(inputs);
    for (size_t i = 0; i < params_.size(); ++i) {
      if (params_[i].requires_grad()) accumulate(i, *result++);
    }
    results.resize(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!results[i].defined()) results[i] = at::zeros_like(inputs[i]);
    }
    return results;
  }

  Gradients grads() const { return grads_.copy(); }

 private:
  struct Call {
    std::vector<at::Tensor> inputs;
    std::vector<at::Tensor> outputs;
  };

  void accumulate(size_t index, const at::Tensor& grad) {
    if (!grad.defined()) return;
    const std::optional<at::Tensor> sum = grads_.get(index);
    // Not in place, as autograd may hand one tensor to several parameters. torch adds sparse to dense only.
    grads_.set(index, !sum ? grad : sum->is_sparse() ? grad.add(*sum) : sum->add(grad));
  }

  const std::vector<at::Tensor>& params_;
  Gradients grads_;
  std::unordered_map<int64_t, Call> calls_;
};

}  // namespace scriptoptim::server
