#include "job/accuracy.h"

#include <cmath>

namespace scriptoptim {
namespace {

int64_t count_of(const at::Tensor& flags) { return flags.sum().item<int64_t>(); }

Hits hits_among(const at::Tensor& guesses, const at::Tensor& labels, const at::Tensor& counted) {
  return {count_of(guesses.eq(labels).logical_and(counted)), count_of(counted)};
}

// The loss has put each label beside its scores, through any transposition or shift.
Hits hits_of_loss(const LabelLoss& loss, const at::Tensor& scores, const at::Tensor& target) {
  const at::Tensor guesses = loss.scores.argmax(loss.scores.dim() > 1);
  // A loss may add a margin or a prior, which a prediction lacks. So a plain table of scores speaks for
  // itself.
  if (scores.defined() && scores.dim() == 2 && scores.sizes() == loss.scores.sizes() &&
      target.numel() == guesses.numel() && target.flatten().equal(loss.labels.to(at::kLong))) {
    const at::Tensor own = scores.argmax(1);
    const bool transposed = scores.size(0) == scores.size(1) &&
                            count_of(scores.argmax(0).eq(guesses)) > count_of(own.eq(guesses));
    if (!transposed) return hits_among(own, loss.labels, loss.counted());
  }
  return hits_among(guesses, loss.labels, loss.counted());
}

at::Tensor is_a_class(const at::Tensor& target, int64_t classes) {
  return target.ge(0).logical_and(target.lt(classes));
}

// Among several that fit by their shape, the axis along which renumbering the classes leaves the loss as it
// is.
std::optional<int64_t> axis_of_classes(const Optimizer& job, const at::Tensor& scores,
                                       const at::Tensor& target) {
  std::vector<int64_t> axes;
  for (int64_t axis = 1; axis < scores.dim(); ++axis) {
    if (scores.size(axis) > 1 && scores.select(axis, 0).sizes() == target.sizes()) axes.push_back(axis);
  }
  if (axes == std::vector<int64_t>{1}) return 1;
  if (axes.empty() || !has_criterion(job)) return std::nullopt;
  const double loss = loss_from(job, scores.clone(), {target.clone()}).item<double>();
  double least = std::abs(loss) * (scores.element_size() == 2 ? 1e-2 : 1e-4) + 1e-6;
  std::optional<int64_t> found;
  for (const int64_t axis : axes) {
    const int64_t classes = scores.size(axis);
    const at::Tensor next = target.add(1).remainder(classes).where(is_a_class(target, classes), target);
    const double change = std::abs(loss_from(job, scores.roll(1, axis), {next}).item<double>() - loss);
    if (change <= least) std::tie(least, found) = std::pair(change, axis);
  }
  return found;
}

}  // namespace

std::optional<double> threshold_of(const Optimizer& job) {
  for (const torch::jit::Module& module : job.module().attr("criterion").toModule().modules()) {
    const std::string& name = module.type()->name()->name();
    if (name == "BCEWithLogitsLoss") return 0.0;
    if (name == "BCELoss") return 0.5;
  }
  return std::nullopt;
}

std::optional<Hits> binary_hits(const at::Tensor& scores, const at::Tensor& target, double threshold) {
  // A column of scores would broadcast against a row of targets.
  if (!scores.defined() || scores.squeeze().sizes() != target.squeeze().sizes()) return std::nullopt;
  return Hits{count_of(scores.squeeze().gt(threshold).eq(target.squeeze().gt(0.5))), target.numel()};
}

std::optional<Hits> class_hits(const Optimizer& job, const at::Tensor& scores, const at::Tensor& target,
                               const std::vector<LabelLoss>& losses) {
  if (losses.size() == 1) return hits_of_loss(losses.front(), scores, target);
  const std::optional<int64_t> axis = scores.defined() ? axis_of_classes(job, scores, target) : std::nullopt;
  if (!axis) return std::nullopt;
  at::Tensor counted = is_a_class(target, scores.size(*axis));
  for (const LabelLoss& loss : losses) counted = counted.logical_and(target.ne(loss.ignored_label));
  return hits_among(scores.argmax(*axis), target, counted);
}

}  // namespace scriptoptim
