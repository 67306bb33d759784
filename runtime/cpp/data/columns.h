// Which of a data file's tensors goes to which argument of the model, and which is the target.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/shard.h"
#include "embed/optimizer.h"

namespace scriptoptim {

// The first file that it is shown decides, and the later ones follow that file's names.
class Columns {
 public:
  enum class Wanted { All, Inputs };

  // `flag` is the value of --columns. Throws InputError.
  Columns(const Optimizer& job, const std::optional<std::string>& flag, Wanted wanted = Wanted::All);

  // Throws std::runtime_error. A `held_out` file may use wholly other names than the first.
  Arrangement arrange(const Listing& file, bool held_out);

 private:
  struct Argument {
    std::string name;
    bool takes_tensor;
    bool required;
  };

  Arrangement by_flag(const Listing& file) const;
  Arrangement by_itself(const Listing& file) const;
  Arrangement in_order(const Listing& file, size_t count) const;
  Arrangement inputs_by_itself(const Listing& file) const;
  bool ends_in_a_target(size_t count, const std::string& last_name) const;
  void leave_out(const std::string& target, size_t inputs) const;
  std::optional<Arrangement> by_arguments(const Listing& file, const std::vector<size_t>& columns) const;
  std::optional<size_t> argument_named(const std::string& name) const;

  std::vector<Argument> arguments_;
  bool has_criterion_;
  Wanted wanted_;
  // Whether the last column of a batch goes to the loss.
  bool has_target_;
  std::vector<std::string> asked_;
  // What the first file gave. If it has no names, neither has this.
  std::optional<std::vector<std::string>> first_names_;
  std::vector<size_t> first_slots_;
};

}  // namespace scriptoptim
