#include "runner/evaluate.h"

#include "runner/dry_run.h"

namespace scriptoptim {
namespace {

struct Score {
  int64_t right = 0;
  int64_t labels = 0;
};

// The output above which a binary classifier says yes, if the job's loss is that of one.
std::optional<double> threshold_of(const torch::jit::Module& job) {
  for (const torch::jit::Module& module : job.attr("criterion").toModule().modules()) {
    const std::string& name = module.type()->name()->name();
    if (name == "BCEWithLogitsLoss") return 0.0;
    if (name == "BCELoss") return 0.5;
  }
  return std::nullopt;
}

c10::IValue predict(const Optimizer& job, const std::vector<at::Tensor>& batch) {
  try {
    return job.call("forward", {batch.begin(), batch.end() - 1});
  } catch (const Error&) {
    // The loss of this batch has worked, so this is a model that takes all of it and gives the loss itself.
    return {};
  }
}

// Nothing, if the job is no classifier.
std::optional<Score> score(const Optimizer& job, const std::vector<at::Tensor>& batch) {
  const at::Tensor& target = batch.back();
  const std::optional<double> threshold = threshold_of(job.module());
  if (!threshold && target.scalar_type() != at::kLong) return std::nullopt;
  const c10::IValue result = predict(job, batch);
  if (!result.isTensor()) return std::nullopt;
  const at::Tensor& output = result.toTensor();
  if (threshold) return Score{output.gt(*threshold).eq(target.gt(0.5)).sum().item<int64_t>(), target.numel()};
  // As torch's losses have it, the classes are the second dimension, and a label that is no class is ignored.
  if (output.dim() < 2 || output.size(1) < 2) return std::nullopt;
  const at::Tensor guess = output.argmax(1);
  if (guess.sizes() != target.sizes()) return std::nullopt;
  const at::Tensor counted = target.ge(0).logical_and(target.lt(output.size(1)));
  return Score{guess.eq(target).sum().item<int64_t>(), counted.sum().item<int64_t>()};
}

}  // namespace

Evaluation evaluate(Optimizer& job, const Dataset& data, int64_t batch_size) {
  const DryRun dry_run(job.module(), DryRun::Mode::Evaluation);
  double loss_sum = 0;
  std::optional<Score> total = Score{};
  for (int64_t first = 0; first < data.rows(); first += batch_size) {
    const std::vector<int64_t> rows = row_range(first, std::min(batch_size, data.rows() - first));
    loss_sum += job.call("loss", {data.batch(rows)}).toTensor().item<double>() * std::ssize(rows);
    const std::optional<Score> part = total ? score(job, data.batch(rows)) : std::nullopt;
    total =
        part ? std::optional(Score{total->right + part->right, total->labels + part->labels}) : std::nullopt;
  }
  Evaluation evaluation{loss_sum / data.rows(), std::nullopt};
  if (total && total->labels > 0) evaluation.accuracy = static_cast<double>(total->right) / total->labels;
  return evaluation;
}

bool classifies(Optimizer& job, const Dataset& data, int64_t batch_size) {
  const DryRun dry_run(job.module(), DryRun::Mode::Evaluation);
  return score(job, data.batch(row_range(0, std::min(batch_size, data.rows())))).has_value();
}

Watched watched_by(const Optimizer& job) {
  const c10::IValue schedule = job.module().attr("engine").toModule().attr("schedule");
  if (schedule.isNone()) return Watched::Nothing;
  // ReduceLROnPlateau keeps mode="max" in this attribute. The other schedules ignore what they are told.
  const torch::jit::Object object(schedule.toObject());
  return object.attr("maximize", false).toBool() ? Watched::Accuracy : Watched::Loss;
}

}  // namespace scriptoptim
