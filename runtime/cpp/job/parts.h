// A step whose rows are taken in parts, one after the other or on several ranks, and that equals one batch.
#pragma once

#include "data/dataset.h"
#include "job/calls.h"

namespace scriptoptim {

// Whether the job's loss is a sum over its rows, and not a mean. It may try some batches of `rows` rows,
// which `data` must have.
bool adds_up(Optimizer& job, const Dataset& data, int64_t rows);

// The parts' losses and gradients, each times what its mean divides by: its rows, or the labels that count.
class PartSum {
 public:
  PartSum(const Optimizer& job, bool adds_up);

  void add(const Batch& batch, int64_t rows);

  double loss() const { return loss_; }
  double weight() const { return weight_; }
  // The sum is grads() times scale(), so that a single part needs no copy.
  c10::IValue grads() const;
  double scale() const { return scale_; }
  // What the sums must be multiplied by, if all parts weigh `total` together.
  double normaliser(double total) const { return adds_up_ ? 1 : 1 / total; }

  // The result, if there are no other parts than these.
  LossAndGradients whole() &&;

 private:
  void add_gradients(const c10::IValue& grads, double weight);

  const Optimizer& job_;
  const bool adds_up_;
  int64_t parts_ = 0;
  double loss_ = 0;
  double weight_ = 0;
  double scale_ = 1;
  std::vector<at::Tensor> grads_;
};

}  // namespace scriptoptim
