#pragma once

#include <optional>

#include "common/output.h"
#include "data/dataset.h"
#include "embed/optimizer.h"
#include "job/accuracy.h"
#include "job/inference.h"
#include "job/weighing.h"

namespace scriptoptim {

struct Evaluation {
  double loss;
  std::optional<double> accuracy;
};

JsonLine& add_evaluation(JsonLine& line, const std::optional<Evaluation>& evaluation);

// Sums a job's loss and accuracy over batches, in evaluation mode. Once it is gone, the job is as it was.
class Evaluator {
 public:
  explicit Evaluator(Optimizer& job);

  void add(const Dataset& data, std::span<const int64_t> rows);
  Evaluation result() const;
  bool classifies() const { return classifies_; }

 private:
  c10::IValue predict_without_target(const Batch& batch) const;
  Weighing weighing_of(const std::vector<LabelLoss>& losses, const Dataset& data, int64_t rows);

  const Optimizer& job_;
  const Inference model_;
  const std::optional<double> threshold_;
  std::optional<Weighing> weighing_;
  double loss_sum_ = 0;
  double loss_weight_ = 0;
  bool classifies_ = true;
  Hits hits_;
};

// The mean loss, and the accuracy if the job is a classifier.
Evaluation evaluate(Optimizer& job, const Dataset& data, int64_t batch_size);

// Whether evaluate() gives an accuracy.
bool classifies(Optimizer& job, const Dataset& data, int64_t batch_size);

// What the job's schedule is told after each epoch.
enum class Watched { Nothing, Loss, Accuracy };
Watched watched_by(const Optimizer& job);

}  // namespace scriptoptim
