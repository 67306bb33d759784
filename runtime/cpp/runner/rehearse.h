#pragma once

#include "embed/optimizer.h"
#include "runner/dataset.h"
#include "runner/dry_run.h"
#include "runner/team.h"

namespace scriptoptim {

// Tries the batches that are likeliest to fail, so that bad data is found before the first step and not an
// hour into the run. Leaves the job as it was. Throws InputError; `job_path` is for its message.
void rehearse(const Team& team, Optimizer& job, const std::string& job_path, const Dataset& data,
              int64_t batch_size, DryRun::Mode mode);

}  // namespace scriptoptim
