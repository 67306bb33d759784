// How the losses of several batches make the loss of one batch of all their rows.
#pragma once

#include <vector>

#include "data/dataset.h"
#include "job/label_watch.h"

namespace scriptoptim {

// The loss is a mean over one of the first three, or a sum. Checkpoints hold these numbers.
enum class Weighing : int64_t { WeightedLabels = 1, Labels = 2, Rows = 3, Sum = 4 };

// That of a batch of `rows` rows, whose loss has called `losses`.
double weight_of(Weighing weighing, const std::vector<LabelLoss>& losses, int64_t rows);

// Compares the loss and the gradients of a few rows with those of their two parts, and leaves the job as it
// was. The model is known to take `batch_size` rows. Throws InputError if no weighing gives the whole.
Weighing find_weighing(const Optimizer& job, const Dataset& data, int64_t batch_size);

}  // namespace scriptoptim
