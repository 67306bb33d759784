// Where a run is. A checkpoint keeps it in the job's host_state.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "train/settings.h"

namespace scriptoptim {

struct Position {
  static constexpr double kNoLoss = std::numeric_limits<double>::infinity();

  // What decides the batches. A resumed run must have the same.
  int64_t rows = 0;
  int64_t checksum = 0;
  int64_t batch_size = 0;
  int64_t seed = 0;
  int64_t shuffle = 0;
  int64_t accumulate = 1;
  int64_t drop_last = 0;

  // The job's steps when the run began. Random numbers go on from there, so that a second run does not repeat
  // the first.
  int64_t origin = 0;
  // Skipped ones too.
  int64_t steps_done = 0;
  // The loss of this epoch so far: its sum over the rows, and their number.
  double loss_sum = 0;
  int64_t loss_rows = 0;
  // Whether an epoch has ended, and its evaluation has not.
  int64_t evaluation_due = 0;
  // The Weighing that a trial has found, or 0. A loss near its minimum may be too noisy for another trial.
  int64_t weighing = 0;

  // The least eval_loss so far, on the data with this checksum, and its epoch or 0.
  int64_t eval_checksum = 0;
  double best_loss = kNoLoss;
  int64_t best_epoch = 0;
  // That of the file of --keep-best.
  double kept_loss = kNoLoss;
  // The flag's value, or 0.
  int64_t patience = 0;

  Settings settings = {};

  int64_t rows_per_epoch() const { return drop_last ? rows - rows % batch_size : rows; }
  int64_t rows_per_step() const { return batch_size * accumulate; }
  int64_t steps_per_epoch() const { return (rows_per_epoch() - 1) / rows_per_step() + 1; }
  bool between_epochs() const { return steps_done % steps_per_epoch() == 0; }
  std::vector<int64_t> next_rows() const;
  // For the random numbers that the model draws in the next step.
  uint64_t next_seed() const;
};

// The position of an interrupted run, if `job` holds one. Throws InputError if it is not of the run `wanted`.
std::optional<Position> stored_position(const torch::jit::Module& job, const std::string& path,
                                        const Position& wanted);
void store_position(torch::jit::Module& job, const Position& position);
void clear_position(torch::jit::Module& job);

}  // namespace scriptoptim
