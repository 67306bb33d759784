// What the commands that take a job do first.
#pragma once

#include <string>

#include "common/flags.h"
#include "common/input_error.h"
#include "data/dataset.h"
#include "embed/optimizer.h"

namespace scriptoptim {

// Before any script runs.
void prepare_torch();

inline int64_t batch_size_of(const Flags& flags) {
  return flags.integer("--batch-size", 32, 1, std::numeric_limits<int32_t>::max());
}

// Throws InputError unless `artifact` is a job.
Optimizer as_job(Optimizer artifact, const std::string& path);

// Has `data` give its columns in the widths that the job takes, by trials on its first `rows` rows.
void fit_for_training(Optimizer& job, Dataset& data, int64_t rows);
void fit_for_evaluation(Optimizer& job, Dataset& data, int64_t rows);

}  // namespace scriptoptim
