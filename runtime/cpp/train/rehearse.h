#pragma once

#include <functional>

#include "data/dataset.h"

namespace scriptoptim {

// Calls `run` on the batches that are likeliest to fail, so that bad data is found before the first step and
// not an hour into the run. Throws InputError; `job_path` is for its message.
void rehearse(const std::string& job_path, const Dataset& data, int64_t batch_size, bool drop_last,
              const std::function<void(std::span<const int64_t> rows)>& run);

}  // namespace scriptoptim
