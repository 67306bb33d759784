#include "job/evaluate.h"

#include <algorithm>

#include "common/input_error.h"
#include "embed/engine.h"

namespace scriptoptim {

JsonLine& add_evaluation(JsonLine& line, const std::optional<Evaluation>& evaluation) {
  if (evaluation) line.add("eval_loss", evaluation->loss);
  if (evaluation && evaluation->accuracy) line.add("eval_accuracy", *evaluation->accuracy);
  return line;
}

Evaluator::Evaluator(Optimizer& job) : job_(job), model_(job), threshold_(threshold_of(job)) {}

void Evaluator::add(const Dataset& data, std::span<const int64_t> rows) {
  const Batch batch = data.batch(rows);
  const bool own_loss = !has_criterion(job_);
  classifies_ &= threshold_ || batch.back().scalar_type() == at::kLong;
  const c10::IValue output = !own_loss     ? model_.forward(inputs_of(job_, batch))
                             : classifies_ ? predict_without_target(data.batch(rows))
                                           : c10::IValue();
  // Both before the loss, which is free to write to them.
  const at::Tensor target = classifies_ ? batch.back().clone() : at::Tensor();
  const at::Tensor scores = classifies_ && output.isTensor() ? output.toTensor().clone() : at::Tensor();

  std::optional<LabelWatch> watch(std::in_place);
  const at::Tensor loss = own_loss ? model_.loss(batch) : loss_from(job_, output, batch);
  const std::vector<LabelLoss> losses = watch->losses();
  watch.reset();
  // With no label that counts, the loss is NaN.
  if (const double weight = weight_of(weighing_of(losses, data, std::ssize(rows)), losses, std::ssize(rows));
      weight != 0) {
    loss_sum_ += loss.item<double>() * weight;
    loss_weight_ += weight;
  }

  if (!classifies_) return;
  const std::optional<Hits> hits =
      threshold_ ? binary_hits(scores, target, *threshold_) : class_hits(job_, scores, target, losses);
  classifies_ = hits.has_value();
  if (hits) hits_ = {hits_.right + hits->right, hits_.labels + hits->labels};
}

// A loss that sums its labels' terms may divide by their number itself, which only a trial shows.
Weighing Evaluator::weighing_of(const std::vector<LabelLoss>& losses, const Dataset& data, int64_t rows) {
  if (std::ranges::all_of(losses, &LabelLoss::is_mean)) return Weighing::WeightedLabels;
  if (!weighing_) {
    try {
      weighing_ = find_weighing(job_, data, rows);
    } catch (const InputError&) {
      weighing_ = Weighing::Rows;
    }
  }
  return *weighing_ == Weighing::Sum ? Weighing::Rows : *weighing_;
}

Evaluation Evaluator::result() const {
  Evaluation evaluation{loss_sum_ / loss_weight_, std::nullopt};
  if (classifies_ && hits_.labels > 0) evaluation.accuracy = static_cast<double>(hits_.right) / hits_.labels;
  return evaluation;
}

// A model that computes its own loss may give its predictions if it gets no target.
c10::IValue Evaluator::predict_without_target(const Batch& batch) const {
  const c10::FunctionSchema& schema = model_of(job_).get_method("forward").function().getSchema();
  if (!schema.returns()[0].type()->isSubtypeOf(*c10::TensorType::get())) return {};
  try {
    return model_.forward(std::span(batch).first(batch.size() - 1));
  } catch (const std::exception&) {
    // It needs one. Any other fault shows again in the loss.
    return {};
  }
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
