#pragma once

#include <optional>
#include <string>

#include "ranks/team.h"
#include "train/position.h"
#include "train/progress.h"

namespace scriptoptim {

struct Plan {
  std::string out;
  int64_t epochs;
  int64_t checkpoint_every;  // 0 for never.
  std::optional<std::string> keep_best;
  int64_t patience;  // 0 for no end.
  c10::Device device;
  bool adds_up = false;  // See job/parts.h.
};

// The training loop, on input that has been checked.
class Run {
 public:
  Run(Team& team, Optimizer& job, const Dataset& data, const std::optional<Dataset>& held_out,
      const Plan& plan, const Position& position);

  // Trains until the last epoch, the end of its patience or a stop signal, and saves. Returns the exit
  // status.
  int finish();

 private:
  void step();
  void end_epoch();
  void judge(int64_t epoch);
  void save(bool finished);
  void check_parameters() const;
  JsonLine& add_losses(JsonLine& line) const;
  void summarise(int signal, double seconds);
  [[noreturn]] void abandon(const std::string& cause) const;

  bool leads() const { return team_.rank() == 0; }
  double mean_loss() const { return position_.loss_sum / static_cast<double>(position_.loss_rows); }

  Team& team_;
  Optimizer& job_;
  const Dataset& data_;
  const std::optional<Dataset>& held_out_;
  const Plan plan_;
  Position position_;
  Progress progress_;
  std::optional<Evaluation> evaluation_;
  std::vector<at::Tensor> finite_params_;  // Those that began finite: a mask, say, may hold -inf.
  int64_t steps_;
  std::optional<int64_t> saved_steps_;
  bool out_of_patience_ = false;
};

}  // namespace scriptoptim
