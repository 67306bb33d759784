#pragma once

#include <optional>
#include <string>

#include "job/health.h"
#include "job/model_state.h"
#include "ranks/team.h"
#include "train/best_file.h"
#include "train/position.h"
#include "train/progress.h"

namespace scriptoptim {

struct Plan {
  std::string out;
  int64_t epochs;
  int64_t checkpoint_every;  // 0 for never.
  bool keeps_best;
  int64_t patience;  // 0 for no end.
  c10::Device device;
  // A step of one part is its sum.
  Weighing weighing = Weighing::Sum;
};

// The training loop, on input that has been checked.
class Run {
 public:
  Run(Team& team, Optimizer& job, const Dataset& data, const std::optional<Dataset>& held_out,
      std::optional<BestFile>& best, const Health& health, const Plan& plan, const Position& position);

  // Trains until the last epoch, the end of its patience or a stop signal, and saves. Returns the exit
  // status.
  int finish();

 private:
  int train();
  void step();
  void end_epoch();
  Evaluation evaluate_held_out();
  void judge(int64_t epoch);
  void save(bool finished);
  void rescue();
  void check_health() const;
  JsonLine& add_losses(JsonLine& line) const;
  void summarise(int signal, double seconds);
  [[noreturn]] void abandon(const std::string& cause) const;

  bool leads() const { return team_.rank() == 0; }
  double mean_loss() const { return position_.loss_sum / static_cast<double>(position_.loss_rows); }

  Team& team_;
  Optimizer& job_;
  const Dataset& data_;
  const std::optional<Dataset>& held_out_;
  std::optional<BestFile>& best_;
  const Health& health_;
  const Plan plan_;
  Position position_;
  Progress progress_;
  std::optional<Evaluation> evaluation_;
  ModelState before_step_;
  int64_t steps_;
  // The steps of this process that were not taken, for a gradient that was not finite or for want of labels.
  int64_t skipped_ = 0;
  int64_t passed_over_ = 0;
  std::optional<int64_t> saved_steps_;
  bool out_of_patience_ = false;
};

}  // namespace scriptoptim
