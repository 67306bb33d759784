#include "job/parts.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "embed/gradients.h"
#include "job/dry_run.h"

namespace scriptoptim {
namespace {

// A new tensor: autograd may give an expanded gradient, or one tensor for two parameters. Halves are summed
// in float32.
at::Tensor weighted(const at::Tensor& grad, double weight) {
  return grad.to(c10::promoteTypes(grad.scalar_type(), at::kFloat)).mul(weight);
}

// Whether a loss of NaN is a mean over no labels.
bool lacks_labels(const Optimizer& job, const Batch& batch) {
  const DryRun dry_run(job.module(), DryRun::Mode::Training);
  const LabelWatch watch;
  loss_from(job, forward_of(job, inputs_of(job, batch)), batch);
  return std::ranges::any_of(watch.losses(),
                             [](const LabelLoss& each) { return each.weighted_count() == 0; });
}

}  // namespace

PartSum::PartSum(const Optimizer& job, Weighing weighing) : job_(job), weighing_(weighing) {}

void PartSum::add(const Batch& batch, int64_t rows, bool is_last) {
  // A watch slows every operator, so it runs only if the weight needs it, and sees the model only if the loss
  // is in there.
  const bool counts_labels = weighing_ == Weighing::WeightedLabels || weighing_ == Weighing::Labels;
  std::optional<LabelWatch> watch;
  if (counts_labels && !has_criterion(job_)) watch.emplace();
  c10::IValue output = forward_of(job_, inputs_of(job_, batch));
  if (counts_labels && !watch) watch.emplace();
  const at::Tensor loss = loss_from(job_, std::exchange(output, {}), batch);
  const double value = loss.item<double>();
  const double weight = weight_of(weighing_, watch ? watch->losses() : std::vector<LabelLoss>(), rows);
  watch.reset();
  if (weight == 0) return;
  const auto complete = [&](size_t index, const at::Tensor& grad) {
    if (parts_ == 0) return grad;
    at::Tensor sum = std::exchange(grads_[index], {});
    add_gradient(sum, grad, weight);
    return sum.mul_(normaliser(weight_ + weight)).to(grad.scalar_type());
  };
  // First, so that the activations are freed before the model runs again.
  const c10::IValue grads = is_last && !std::isnan(value) ? last_gradients_of(job_, loss, complete)
                                                          : job_.call("_gradients_of", {loss});
  if (std::isnan(value) && lacks_labels(job_, batch)) return;
  add_gradients(grads, weight);
  loss_ += value * weight;
  weight_ += weight;
}

void PartSum::add_gradient(at::Tensor& sum, const at::Tensor& grad, double weight) const {
  if (parts_ == 1 && sum.defined()) sum = weighted(sum, scale_);
  if (!grad.defined()) return;
  if (!sum.defined()) {
    sum = parts_ == 0 ? grad : weighted(grad, weight);
  } else if (sum.is_sparse() || grad.is_sparse()) {
    sum = sum.is_sparse() ? weighted(grad, weight).add(sum) : sum.add_(weighted(grad, weight));
  } else {
    sum.add_(grad, weight);
  }
}

void PartSum::add_gradients(const c10::IValue& grads, double weight) {
  const at::NoGradGuard no_grad;
  grads_.resize(grads.toListRef().size());
  for (size_t i = 0; i < grads_.size(); ++i) {
    const c10::IValue& entry = grads.toListRef()[i];
    add_gradient(grads_[i], entry.isNone() ? at::Tensor() : entry.toTensor(), weight);
  }
  scale_ = parts_++ == 0 ? weight : 1;
}

c10::IValue PartSum::grads() const {
  return optional_tensors(parts_ == 0 ? std::vector<at::Tensor>(job_.params().size()) : grads_);
}

std::optional<LossAndGradients> PartSum::whole() && {
  if (parts_ == 0) return std::nullopt;
  // A single part is the whole already.
  if (parts_ > 1) {
    const at::NoGradGuard no_grad;
    const std::vector<at::Tensor> params = job_.params();
    for (size_t i = 0; i < grads_.size(); ++i) {
      if (grads_[i].defined()) grads_[i] = grads_[i].mul_(normaliser(weight_)).to(params[i].scalar_type());
    }
  }
  return LossAndGradients{loss_ * normaliser(weight_), grads()};
}

}  // namespace scriptoptim
