#include "job/parts.h"

#include <cmath>

#include "embed/gradients.h"
#include "job/inference.h"
#include "job/label_watch.h"

namespace scriptoptim {
namespace {

// A new tensor: autograd may give an expanded gradient, or one tensor for two parameters. Halves are summed
// in float32.
at::Tensor weighted(const at::Tensor& grad, double weight) {
  return grad.to(c10::promoteTypes(grad.scalar_type(), at::kFloat)).mul(weight);
}

}  // namespace

bool adds_up(Optimizer& job, const Dataset& data, int64_t rows) {
  const c10::IValue reduction = job.module().attr("criterion").toModule().attr("reduction", c10::IValue());
  if (reduction.isString() && reduction.toStringRef() == "sum") return true;
  // A function does not say, but a sum doubles when each row is given twice.
  constexpr int kTries = 16;
  const int64_t half = std::max<int64_t>(1, rows / 2);
  const Inference model(job);
  try {
    for (int64_t attempt = 0; attempt < kTries; ++attempt) {
      const std::vector<int64_t> once = row_range((data.rows() - half) / kTries * attempt, half);
      const double loss = model.loss(data.batch(once)).item<double>();
      // As when no label of these rows counts.
      if (loss == 0 || !std::isfinite(loss)) continue;
      std::vector<int64_t> twice = once;
      twice.insert(twice.end(), once.begin(), once.end());
      return std::abs(model.loss(data.batch(twice)).item<double>() / loss - 2) < 0.05;
    }
  } catch (const std::exception&) {
    // As from a trace that takes one size of batch.
  }
  return false;
}

PartSum::PartSum(const Optimizer& job, bool adds_up)
    : job_(job), adds_up_(adds_up), grads_(job.params().size()) {}

void PartSum::add(const Batch& batch, int64_t rows) {
  // A watch slows every operator, so it sees the model only if the loss is in there.
  std::optional<LabelWatch> watch;
  if (!has_criterion(job_)) watch.emplace();
  const c10::IValue output = job_.call("forward", arguments_of(job_, inputs_of(job_, batch)));
  if (!watch) watch.emplace();
  const at::Tensor loss = loss_from(job_, output, batch);
  const double weight = adds_up_ ? 1 : watch->mean_divisor().value_or(rows);
  watch.reset();
  // With no label that counts, the loss is NaN.
  if (weight == 0) return;
  add_gradients(job_.call("_gradients_of", {loss}), weight);
  loss_ += loss.item<double>() * weight;
  weight_ += weight;
}

void PartSum::add_gradients(const c10::IValue& grads, double weight) {
  const at::NoGradGuard no_grad;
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

c10::IValue PartSum::grads() const { return optional_tensors(grads_); }

LossAndGradients PartSum::whole() && {
  const at::NoGradGuard no_grad;
  const std::vector<at::Tensor> params = job_.params();
  // A single part is the whole already.
  for (size_t i = 0; i < grads_.size() && parts_ > 1; ++i) {
    if (grads_[i].defined()) grads_[i] = grads_[i].mul_(normaliser(weight_)).to(params[i].scalar_type());
  }
  return {loss_ * normaliser(weight_), grads()};
}

}  // namespace scriptoptim
