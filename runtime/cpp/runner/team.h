#pragma once

#include <span>

#include "embed/optimizer.h"
#include "runner/dataset.h"
#include "runner/input_error.h"
#include "runner/signals.h"

namespace scriptoptim {

// The processes that train one job together. This base is a team of one. Every member makes the same calls
// in the same order, and gets the same answers from all but rank().
class Team {
 public:
  virtual ~Team() = default;

  // Only rank 0 prints and writes.
  virtual int64_t rank() const { return 0; }

  // One step on these rows of `data`. Returns their loss.
  virtual double step(Optimizer& job, const Dataset& data, std::span<const int64_t> rows) {
    return as_input_error(
        [&] { return job.call("train_step", {data.batch(rows)}).toTensor().item<double>(); });
  }

  // The signal that has asked any member to stop, or 0. Called after every step.
  virtual int stop_signal() { return scriptoptim::stop_signal(); }

  // Rank 0's `value`.
  virtual double from_leader(double value) { return value; }
};

}  // namespace scriptoptim
