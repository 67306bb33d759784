// Where a run is in its data. A checkpoint keeps it in the job's host_state.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace torch::jit {
struct Module;
}

namespace scriptoptim {

struct Place {
  // What decides the batches. A resumed run must have the same.
  int64_t rows = 0;
  int64_t checksum = 0;
  int64_t batch_size = 0;
  int64_t seed = 0;
  int64_t shuffle = 0;

  // The job's steps when the run began. Random numbers go on from there, so that a second run does not repeat
  // the first.
  int64_t origin = 0;
  int64_t batches_done = 0;
  // The loss of this epoch so far: its sum over the rows, and their number.
  double loss_sum = 0;
  int64_t loss_rows = 0;

  int64_t batches_per_epoch() const { return (rows - 1) / batch_size + 1; }
  bool between_epochs() const { return batches_done % batches_per_epoch() == 0; }
  std::vector<int64_t> next_rows() const;
  // For the random numbers that the model draws in the next batch.
  uint64_t next_seed() const;
};

// The place of an interrupted run, if `job` holds one. Throws InputError if it is not of the run `wanted`.
std::optional<Place> stored_place(const torch::jit::Module& job, const std::string& path,
                                  const Place& wanted);
void store_place(torch::jit::Module& job, const Place& place);
void clear_place(torch::jit::Module& job);

}  // namespace scriptoptim
