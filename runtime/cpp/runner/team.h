#pragma once

#include <functional>
#include <span>

#include "embed/optimizer.h"
#include "runner/artifact.h"
#include "runner/dataset.h"
#include "runner/input_error.h"
#include "runner/signals.h"

namespace scriptoptim {

// The processes that train one job together. This base is a team of one. Every member makes the same calls
// in the same order, and gets the same answers from all but rank() and share().
class Team {
 public:
  virtual ~Team() = default;

  // Only rank 0 prints and writes.
  virtual int64_t rank() const { return 0; }

  // Runs `work`, which makes all the calls below, and returns the exit status. One member's error ends all.
  virtual int run(const std::function<int()>& work) { return work(); }

  // Rank 0's artifact.
  virtual Optimizer load(const Flags& flags) { return load_artifact(flags.file(), flags); }

  // Throws InputError unless the members have the same value for each subject. Called once, before any step.
  virtual void agree(const Optimizer&, const std::vector<std::pair<std::string, std::string>>& /*facts*/) {}

  // This member's part of a batch. It may be empty.
  virtual std::span<const int64_t> share(std::span<const int64_t> rows) const { return rows; }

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
