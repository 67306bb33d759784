// Which of a classifier's labels are right.
#pragma once

#include <optional>

#include "job/calls.h"
#include "job/label_watch.h"

namespace scriptoptim {

struct Hits {
  int64_t right = 0;
  int64_t labels = 0;
};

// The output above which a binary classifier says yes, if the job's loss is that of one.
std::optional<double> threshold_of(const Optimizer& job);

// These give nothing if the job is no classifier. `scores` is undefined unless the model's output is a
// tensor.
std::optional<Hits> binary_hits(const at::Tensor& scores, const at::Tensor& target, double threshold);
// `losses` are those that the job has called for this batch.
std::optional<Hits> class_hits(const Optimizer& job, const at::Tensor& scores, const at::Tensor& target,
                               const std::vector<LabelLoss>& losses);

}  // namespace scriptoptim
