#pragma once

#include <optional>

#include "data/dataset.h"
#include "job/inference.h"
#include "job/outputs.h"

namespace scriptoptim {

// Runs a job's model on rows of inputs.
class Predictor {
 public:
  // It has `data` give its columns in the widths that the model takes.
  Predictor(Optimizer& job, Dataset& data, int64_t batch_size);

  Outputs outputs(std::span<const int64_t> rows);
  // For each of `found`, the outputs of `rows`: the axis that has an entry for each row, if there is one.
  std::vector<std::optional<int64_t>> axes_of_rows(const Outputs& found, std::span<const int64_t> rows);

 private:
  std::optional<Outputs> tried(const std::vector<int64_t>& rows);

  const Optimizer& job_;
  const Dataset& data_;
  const Inference model_;
  bool skips_last_ = false;
};

}  // namespace scriptoptim
