#pragma once

#include <torch/csrc/jit/api/module.h>

#include <string>
#include <vector>

#include "ranks/rendezvous.h"

namespace scriptoptim {

// The scripted collectives, on the group of all ranks. Every rank makes the same calls in the same order.
// If another rank is gone, a call prints why and ends the process with status 1.
class Channel {
 public:
  explicit Channel(const Membership& member);

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }

  // Replaces `values` with their sum over the ranks.
  void sum(const at::Tensor& values);
  // Replaces `values` with rank 0's.
  void broadcast(const at::Tensor& values);
  // Every rank's `text`, in order.
  std::vector<std::string> gather(const std::string& text);

  // Sends nothing: this rank's part of the census that `combine` takes, summed.
  at::Tensor census(const c10::IValue& grads);
  // The sum over the ranks of `weight` times `grads`.
  c10::IValue combine(const c10::IValue& params, const c10::IValue& grads, double weight,
                      const at::Tensor& census);

 private:
  c10::IValue collective(const std::string& method, std::vector<c10::IValue> arguments);

  int64_t rank_;
  int64_t size_;
  torch::jit::Module script_;
  c10::IValue group_;
};

}  // namespace scriptoptim
