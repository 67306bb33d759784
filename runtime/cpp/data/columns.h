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

  // With Wanted::Inputs: the label of a column that was left out as the target, though the model has an
  // optional argument that it may have been meant for.
  const std::optional<std::string>& spare() const { return spare_; }
  // Columns that end with that one.
  Columns with_spare() const;

 private:
  struct Argument {
    std::string name;
    bool takes_tensor;
    bool required;
  };

  Arrangement without_spare(const Listing& file, bool held_out);
  Arrangement by_flag(const Listing& file) const;
  Arrangement by_itself(const Listing& file);
  std::vector<size_t> without_extras(const Listing& file) const;
  Arrangement in_order(const Listing& file, size_t count) const;
  Arrangement inputs_by_itself(const Listing& file);
  bool ends_in_a_target(size_t count, const std::string& last_name) const;
  void leave_out(const Listing& file, size_t column, size_t inputs);
  size_t places() const;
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
  // The last name of --columns, if it is taken for the target's.
  std::optional<std::string> asked_target_;
  std::optional<std::string> spare_;
  std::string spare_name_;
  bool takes_spare_ = false;
};

}  // namespace scriptoptim
