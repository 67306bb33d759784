#include "job/evaluate.h"

#include "embed/engine.h"
#include "job/label_watch.h"

namespace scriptoptim {
namespace {

std::optional<double> threshold_of(const torch::jit::Module& job) {
  for (const torch::jit::Module& module : job.attr("criterion").toModule().modules()) {
    const std::string& name = module.type()->name()->name();
    if (name == "BCEWithLogitsLoss") return 0.0;
    if (name == "BCELoss") return 0.5;
  }
  return std::nullopt;
}

}  // namespace

JsonLine& add_evaluation(JsonLine& line, const std::optional<Evaluation>& evaluation) {
  if (evaluation) line.add("eval_loss", evaluation->loss);
  if (evaluation && evaluation->accuracy) line.add("eval_accuracy", *evaluation->accuracy);
  return line;
}

Evaluator::Evaluator(Optimizer& job) : job_(job), model_(job), threshold_(threshold_of(job.module())) {}

void Evaluator::add(const Dataset& data, std::span<const int64_t> rows) {
  const Batch batch = data.batch(rows);
  const bool own_loss = !has_criterion(job_);
  classifies_ &= threshold_ || batch.back().scalar_type() == at::kLong;
  // Both before the loss, which is free to write to them.
  const at::Tensor target = classifies_ ? batch.back().clone() : at::Tensor();
  const c10::IValue output = !own_loss     ? model_.forward(inputs_of(job_, batch))
                             : classifies_ ? predict_without_target(data.batch(rows))
                                           : c10::IValue();
  const at::Tensor guess = classifies_ ? guesses(output, target) : at::Tensor();
  const int64_t classes = guess.defined() && !threshold_ ? output.toTensor().size(1) : 0;

  LabelWatch watch;
  const at::Tensor loss = own_loss ? model_.loss(batch) : loss_from(job_, output, batch);
  // With no label that counts, the loss is NaN.
  if (const double weight = watch.divisor().value_or(rows.size()); weight != 0) {
    loss_sum_ += loss.item<double>() * weight;
    loss_weight_ += weight;
  }

  classifies_ = guess.defined();
  if (!classifies_) return;
  if (threshold_) {
    right_ += guess.eq(target.gt(0.5)).sum().item<int64_t>();
    labels_ += target.numel();
    return;
  }
  const at::Tensor counted =
      target.ge(0).logical_and(target.lt(classes)).logical_and(target.ne(watch.ignored_label().value_or(-1)));
  right_ += guess.eq(target).logical_and(counted).sum().item<int64_t>();
  labels_ += counted.sum().item<int64_t>();
}

Evaluation Evaluator::result() const {
  Evaluation evaluation{loss_sum_ / loss_weight_, std::nullopt};
  if (classifies_ && labels_ > 0) evaluation.accuracy = static_cast<double>(right_) / labels_;
  return evaluation;
}

// A model that computes its own loss may give its predictions if it gets no target.
c10::IValue Evaluator::predict_without_target(const Batch& batch) const {
  try {
    return model_.forward(std::span(batch).first(batch.size() - 1));
  } catch (const std::exception&) {
    // It needs one. Any other fault shows again in the loss.
    return {};
  }
}

// Undefined if the job is no classifier. As torch's losses have it, the classes are the second dimension.
at::Tensor Evaluator::guesses(const c10::IValue& output, const at::Tensor& target) const {
  if (!output.isTensor()) return {};
  const at::Tensor& scores = output.toTensor();
  if (threshold_) return scores.gt(*threshold_);
  if (scores.dim() < 2 || scores.size(1) < 2) return {};
  const at::Tensor guess = scores.argmax(1);
  return guess.sizes() == target.sizes() ? guess : at::Tensor();
}

Evaluation evaluate(Optimizer& job, const Dataset& data, int64_t batch_size) {
  Evaluator evaluator(job);
  for (int64_t first = 0; first < data.rows(); first += batch_size)
    evaluator.add(data, row_range(first, std::min(batch_size, data.rows() - first)));
  return evaluator.result();
}

bool classifies(Optimizer& job, const Dataset& data, int64_t batch_size) {
  Evaluator evaluator(job);
  evaluator.add(data, row_range(0, std::min(batch_size, data.rows())));
  return evaluator.classifies();
}

Watched watched_by(const Optimizer& job) {
  const std::string wanted = Engine(job.module()).watched_metric();
  return wanted.empty() ? Watched::Nothing : wanted == "max" ? Watched::Accuracy : Watched::Loss;
}

}  // namespace scriptoptim
