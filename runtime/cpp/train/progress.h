#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "job/evaluate.h"

namespace scriptoptim {

// Tells stderr how a run goes: a bar on a terminal, and elsewhere a plain line now and then.
class Progress {
 public:
  // The run has `epochs` times `steps_per_epoch` steps, and `done` of them were done before.
  Progress(const Optimizer& job, int64_t epochs, int64_t steps_per_epoch, int64_t done);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { clear(); }

  // Cheap enough to call after every step.
  void update(int64_t done, double loss);
  void end_epoch(int64_t done, double loss, const std::optional<Evaluation>& evaluation);
  // Takes the bar off the terminal, so that something else can be printed.
  void clear();
  double seconds() const;

 private:
  using Clock = std::chrono::steady_clock;

  std::string epoch(int64_t done) const;
  std::string figures(double loss) const;
  std::string pace(int64_t done) const;

  const Optimizer& job_;
  const int64_t epochs_;
  const int64_t steps_per_epoch_;
  const int64_t done_before_;
  const bool terminal_;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point due_;
  bool bar_shown_ = false;
};

}  // namespace scriptoptim
