#pragma once

#include <functional>
#include <span>

#include "common/artifact.h"
#include "common/input_error.h"
#include "common/signals.h"
#include "embed/optimizer.h"
#include "job/parts.h"

namespace scriptoptim {

// Unwinds a member whose peer has failed.
struct PeerFailed {
  // Whether the peer has only lost its data, before the step wrote anything.
  bool lost_data;
};

// The processes that train one job together. This base is a team of one. Every member makes the same calls
// in the same order, and gets the same answers from all but rank() and share().
class Team {
 public:
  virtual ~Team() = default;

  // Only rank 0 prints and writes.
  virtual int64_t rank() const { return 0; }
  virtual int64_t size() const { return 1; }

  // Runs `work`, which makes all the calls below, and returns the exit status. One member's error ends all.
  virtual int run(const std::function<int()>& work) { return work(); }

  // Rank 0's artifact.
  virtual Optimizer load(const Flags& flags) { return load_artifact(flags.file(), flags); }

  // Throws InputError unless the members have the same value for each subject. Called once, before any step.
  virtual void agree(const Optimizer&, const std::vector<std::pair<std::string, std::string>>& /*facts*/) {}

  // This member's part of a batch. It may be empty. The first members get the rows that are left over, so
  // rank 0, whose buffers are saved, always has some.
  std::span<const int64_t> share(std::span<const int64_t> rows) const {
    const auto [each, extra] = std::div(std::ssize(rows), size());
    return rows.subspan(rank() * each + std::min(rank(), extra), each + (rank() < extra));
  }

  // One step on these rows of `data`, of which the team takes `batch_size` at a time. Returns their loss, or
  // nothing, with no step, if none of their labels counts.
  std::optional<double> step(Optimizer& job, const Dataset& data, std::span<const int64_t> rows,
                             size_t batch_size, Weighing weighing) {
    // A rule that searches asks for the gradients many times, and one batch is read only once for that.
    Batch batch;
    return step_with(job, [&] {
      PartSum sum(job, weighing);
      for (size_t first = 0; first < rows.size(); first += batch_size) {
        const auto own = share(rows.subspan(first, std::min(batch_size, rows.size() - first)));
        if (own.empty()) continue;
        if (batch.empty() || rows.size() > batch_size) batch = data.batch(own);
        const bool is_last = size() == 1 && first + batch_size >= rows.size();
        as_input_error([&] { sum.add(batch, std::ssize(own), is_last); });
      }
      return total(job, std::move(sum));
    });
  }

  // The signal that has asked any member to stop, or 0. Called after every step.
  virtual int stop_signal() { return scriptoptim::stop_signal(); }

  // Rank 0's `value`.
  virtual double from_leader(double value) { return value; }

 private:
  // The loss and the gradients of all the members' parts.
  virtual std::optional<LossAndGradients> total(const Optimizer&, PartSum own) {
    return std::move(own).whole();
  }
};

}  // namespace scriptoptim
