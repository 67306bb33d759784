// A step whose rows are taken in parts, one after the other or on several ranks, and that equals one batch.
#pragma once

#include "job/calls.h"
#include "job/weighing.h"

namespace scriptoptim {

// The parts' losses and gradients, each times what its mean divides by: its rows, or the labels that count.
class PartSum {
 public:
  PartSum(const Optimizer& job, Weighing weighing);

  // A batch in which no label counts weighs nothing. If it `is_last` of all, here and on any other rank, a
  // job that is in_backward steps its large parameters, which then have no gradient.
  void add(const Batch& batch, int64_t rows, bool is_last);

  double loss() const { return loss_; }
  double weight() const { return weight_; }
  // The sum is grads() times scale(), so that a single part needs no copy.
  c10::IValue grads() const;
  double scale() const { return scale_; }
  // What the sums must be multiplied by, if all parts weigh `total` together.
  double normaliser(double total) const { return weighing_ == Weighing::Sum ? 1 : 1 / total; }

  // The result, if there are no other parts than these. Nothing, if they weigh nothing.
  std::optional<LossAndGradients> whole() &&;

 private:
  void add_gradients(const c10::IValue& grads, double weight);
  // To one parameter's sum. `grad` may be undefined.
  void add_gradient(at::Tensor& sum, const at::Tensor& grad, double weight) const;

  const Optimizer& job_;
  const Weighing weighing_;
  int64_t parts_ = 0;
  double loss_ = 0;
  double weight_ = 0;
  double scale_ = 1;
  std::vector<at::Tensor> grads_;
};

}  // namespace scriptoptim
