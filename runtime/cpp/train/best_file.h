#pragma once

#include <optional>
#include <string>

#include "data/dataset.h"
#include "train/position.h"

namespace scriptoptim {

// The file of --keep-best. Whatever job it holds is evaluated here, so it stays if it is better, whichever
// run has written it and on whatever data that chose it.
class BestFile {
 public:
  // Throws InputError if the file is there and cannot be evaluated as `job` can.
  BestFile(std::string path, const Optimizer& job, Dataset& held_out, int64_t batch_size);

  const std::string& path() const { return path_; }
  // The eval_loss of what the file holds, or Position::kNoLoss.
  double loss() const { return loss_; }

  // Writes the job, whose eval_loss is `loss`, unless the file is at least as good.
  void offer(double loss);

 private:
  void catch_up();
  double evaluate_file() const;

  const std::string path_;
  const Optimizer& job_;
  Dataset& held_out_;
  const int64_t batch_size_;
  double loss_ = Position::kNoLoss;
  // What tells the file that `loss_` is of from any other. Empty if there is none.
  std::string stamp_;
};

}  // namespace scriptoptim
