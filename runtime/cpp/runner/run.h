#pragma once

#include <optional>
#include <string>

#include "runner/place.h"
#include "runner/progress.h"
#include "runner/team.h"

namespace scriptoptim {

struct Plan {
  std::string out;
  int64_t epochs;
  int64_t checkpoint_every;  // 0 for never.
  c10::Device device;
};

// The training loop, on input that has been checked.
class Run {
 public:
  Run(Team& team, Optimizer& job, const Dataset& data, const std::optional<Dataset>& held_out,
      const Plan& plan, const Place& place);

  // Trains until the last epoch or a stop signal, and saves. Returns the exit status.
  int finish();

 private:
  void step();
  void end_epoch();
  void save(bool finished);
  void summarise(int signal, double seconds);
  [[noreturn]] void abandon(const std::string& cause) const;

  bool leads() const { return team_.rank() == 0; }
  double mean_loss() const { return place_.loss_sum / static_cast<double>(place_.loss_rows); }

  Team& team_;
  Optimizer& job_;
  const Dataset& data_;
  const std::optional<Dataset>& held_out_;
  const Plan plan_;
  Place place_;
  Progress progress_;
  std::optional<Evaluation> evaluation_;
  std::vector<at::Tensor> finite_params_;  // Those that began finite: a mask, say, may hold -inf.
  int64_t steps_;
  std::optional<int64_t> saved_steps_;
};

}  // namespace scriptoptim
