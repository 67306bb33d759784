#include "job/parts.h"

#include <algorithm>
#include <cmath>

#include "embed/gradients.h"

namespace scriptoptim {
namespace {

// A new tensor: autograd may give an expanded gradient, or one tensor for two parameters. Halves are summed
// in float32.
at::Tensor weighted(const at::Tensor& grad, double weight) {
  return grad.to(c10::promoteTypes(grad.scalar_type(), at::kFloat)).mul(weight);
}

}  // namespace

PartSum::PartSum(const Optimizer& job, Weighing weighing) : job_(job), weighing_(weighing) {}

void PartSum::add(const Batch& batch, int64_t rows) {
  // A watch slows every operator, so it sees the model only if the loss is in there.
  std::optional<LabelWatch> watch;
  if (!has_criterion(job_)) watch.emplace();
  const c10::IValue output = forward_of(job_, inputs_of(job_, batch));
  if (!watch) watch.emplace();
  const at::Tensor loss = loss_from(job_, output, batch);
  const double value = loss.item<double>();
  const auto has_no_label = [](const LabelLoss& each) { return each.weighted_count() == 0; };
  if (std::isnan(value) && std::ranges::any_of(watch->losses(), has_no_label)) return;
  const double weight = weight_of(weighing_, watch->losses(), rows);
  watch.reset();
  if (weight == 0) return;
  add_gradients(job_.call("_gradients_of", {loss}), weight);
  loss_ += value * weight;
  weight_ += weight;
}

void PartSum::add_gradients(const c10::IValue& grads, double weight) {
  const at::NoGradGuard no_grad;
  grads_.resize(grads.toListRef().size());
  for (size_t i = 0; i < grads_.size(); ++i) {
    at::Tensor& sum = grads_[i];
    if (parts_ == 1 && sum.defined()) sum = weighted(sum, scale_);
    const c10::IValue& entry = grads.toListRef()[i];
    if (entry.isNone()) continue;
    const at::Tensor& grad = entry.toTensor();
    if (!sum.defined()) {
      sum = parts_ == 0 ? grad : weighted(grad, weight);
    } else if (sum.is_sparse() || grad.is_sparse()) {
      sum = sum.is_sparse() ? weighted(grad, weight).add(sum) : sum.add_(weighted(grad, weight));
    } else {
      sum.add_(grad, weight);
    }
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
