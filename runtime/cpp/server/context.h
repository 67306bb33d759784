// The server's part of one distributed autograd context.
//
// A context belongs to a connection and goes with it, so trainers' ids cannot clash. Each forward call is
// differentiated alone, when the trainer's backward pass comes to it. See _client/autograd.py.
#pragma once

#include <torch/csrc/autograd/autograd.h>

#include <atomic>
#include <unordered_map>
#include <utility>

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

  // Returns the gradients of the call's inputs, and sets those of the parameters aside for accumulate(). In
  // both lists an undefined tensor is no gradient.
  std::vector<at::Tensor> backward(int64_t id, const std::vector<at::Tensor>& output_grads, bool retain) {
    Call& call = find(id);
    std::vector<at::Tensor> roots, root_grads, wanted = call.inputs;
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      if (!output_grads.at(i).defined()) continue;
      roots.push_back(call.outputs[i]);
      root_grads.push_back(output_grads[i]);
    }
    std::ranges::copy_if(params_, std::back_inserter(wanted), &at::Tensor::requires_grad);
    std::vector<at::Tensor> results(wanted.size());
    if (!roots.empty() && !wanted.empty())
      results = torch::autograd::grad(roots, wanted, root_grads, retain, false, /*allow_unused=*/true);

    auto result = results.begin() + std::ssize(call.inputs);
    call.param_grads.clear();
    for (const at::Tensor& param : params_)
      call.param_grads.push_back(param.requires_grad() ? *result++ : at::Tensor());
    results.resize(call.inputs.size());
    return results;
  }

  void accumulate(int64_t id) {
    const std::vector<at::Tensor> found = std::exchange(find(id).param_grads, {});
    for (size_t i = 0; i < found.size(); ++i) add(i, found[i]);
  }

  Gradients grads() const { return grads_.copy(); }

 private:
  struct Call {
    std::vector<at::Tensor> inputs;
    std::vector<at::Tensor> outputs;
    std::vector<at::Tensor> param_grads = {};
  };

  Call& find(int64_t id) {
    const auto found = calls_.find(id);
    TORCH_CHECK(found != calls_.end(), "backward reached a forward call that this context does not hold");
    return found->second;
  }

  void add(size_t index, const at::Tensor& grad) {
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
