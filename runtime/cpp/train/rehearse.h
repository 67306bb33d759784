#pragma once

#include <functional>

#include "data/dataset.h"

namespace scriptoptim {

// What becomes of a last batch that is short. `--drop-last` applies to the training data alone.
enum class ShortBatch { Dropped, Droppable, Needed };

// Calls `run` on the batches that are likeliest to fail, so that bad data is found before the first step and
// not an hour into the run. Throws InputError; `job_path` is for its message.
void rehearse(const std::string& job_path, const Dataset& data, int64_t batch_size, ShortBatch last,
              const std::function<void(std::span<const int64_t> rows)>& run);

}  // namespace scriptoptim
