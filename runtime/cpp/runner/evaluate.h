#pragma once

#include "embed/optimizer.h"
#include "runner/dataset.h"
#include "runner/progress.h"

namespace scriptoptim {

// The mean loss in evaluation mode, and the accuracy if the job is a classifier. Leaves the job as it was.
Evaluation evaluate(Optimizer& job, const Dataset& data, int64_t batch_size);

// Whether evaluate() gives an accuracy.
bool classifies(Optimizer& job, const Dataset& data, int64_t batch_size);

// What the job's schedule is told after each epoch.
enum class Watched { Nothing, Loss, Accuracy };
Watched watched_by(const Optimizer& job);

}  // namespace scriptoptim
