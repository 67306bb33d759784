#include "data/columns.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "common/input_error.h"
#include "common/output.h"
#include "job/calls.h"

namespace scriptoptim {
namespace {

std::vector<size_t> counting(size_t count) {
  std::vector<size_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

bool has_column(const Listing& file, const std::string& name) {
  return std::ranges::count(file.names, name) > 0;
}

std::string names_in(const Listing& file) {
  constexpr size_t kMostShown = 20;
  std::vector<std::string> shown;
  for (size_t i = 0; i < std::min(file.names.size(), kMostShown); ++i) {
    const std::string name = in_quotes(file.names[i]);
    shown.push_back(name.substr(1, name.size() - 2));
  }
  return joined(shown) + (file.names.size() > kMostShown ? ", ..." : "");
}

// `origin` says who wants these names.
std::vector<size_t> columns_named(const Listing& file, const std::vector<std::string>& names,
                                  const std::string& origin) {
  std::vector<size_t> columns;
  for (const std::string& name : names) {
    if (!has_column(file, name)) {
      throw std::runtime_error("it lacks the column '" + name + "' of " + origin + "; " +
                               (file.names.empty() ? "only a dict has names" : "it has " + names_in(file)));
    }
    columns.push_back(std::ranges::find(file.names, name) - file.names.begin());
  }
  return columns;
}

}  // namespace

Columns::Columns(const Optimizer& job, const std::optional<std::string>& flag, Wanted wanted)
    : has_criterion_(has_criterion(job)),
      wanted_(wanted),
      has_target_(has_criterion_ && wanted == Wanted::All) {
  for (const c10::Argument& argument : forward_arguments(job)) {
    arguments_.push_back(
        {argument.name(), c10::TensorType::get()->isSubtypeOf(*argument.type()), !argument.default_value()});
  }
  for (size_t start = 0, end = 0; flag && end != flag->npos; start = end + 1) {
    end = flag->find(',', start);
    asked_.push_back(flag->substr(start, end - start));
    if (asked_.back().empty())
      throw InputError("--columns is '" + *flag + "', but must be names with commas between");
  }
  if (flag && wanted == Wanted::Inputs && ends_in_a_target(asked_.size(), asked_.back())) {
    leave_out(in_quotes(asked_.back()), asked_.size() - 1);
    asked_.pop_back();
  }
}

Arrangement Columns::arrange(const Listing& file, bool held_out) {
  if (!asked_.empty()) return by_flag(file);
  if (!first_names_) {
    const Arrangement first = by_itself(file);
    first_names_.emplace();
    for (const size_t column : first.columns) {
      if (!file.names.empty()) first_names_->push_back(file.names[column]);
    }
    first_slots_ = first.slots;
    return first;
  }
  const bool shares_a_name = std::ranges::any_of(*first_names_, std::bind_front(has_column, std::cref(file)));
  if (!first_names_->empty() && !file.names.empty() && (shares_a_name || !held_out))
    return {columns_named(file, *first_names_, "the first --data"), first_slots_};
  if (file.names.empty() && file.entries.size() == first_slots_.size())
    return {counting(file.entries.size()), first_slots_};
  return by_itself(file);
}

Arrangement Columns::by_flag(const Listing& file) const {
  const std::vector<size_t> columns = columns_named(file, asked_, "--columns");
  // Names may skip an optional argument, but the flag's order stands.
  const std::optional<Arrangement> named = by_arguments(file, columns);
  return named && named->columns == columns ? *named : Arrangement{columns, counting(columns.size())};
}

Arrangement Columns::by_itself(const Listing& file) const {
  if (wanted_ == Wanted::Inputs) return inputs_by_itself(file);
  const size_t count = file.entries.size();
  const auto named = file.names.empty() ? std::nullopt : by_arguments(file, counting(count));
  return named ? *named : in_order(file, count);
}

Arrangement Columns::inputs_by_itself(const Listing& file) const {
  std::vector<size_t> known, others;
  for (size_t column = 0; column < file.names.size(); ++column)
    (argument_named(file.names[column]) ? known : others).push_back(column);
  if (const auto named = known.empty() || others.size() > 1 ? std::nullopt : by_arguments(file, known)) {
    if (!others.empty()) leave_out(in_quotes(file.names[others.front()]), known.size());
    return *named;
  }
  const size_t count = file.entries.size();
  const bool has_one = ends_in_a_target(count, file.names.empty() ? "" : file.names.back());
  const Arrangement inputs = in_order(file, count - has_one);
  if (has_one)
    leave_out(file.names.empty() ? std::to_string(count - 1) : in_quotes(file.names.back()), count - 1);
  return inputs;
}

// A column that could also fill an optional argument is the target, as in training, unless it has that name.
bool Columns::ends_in_a_target(size_t count, const std::string& last_name) const {
  const auto inputs =
      std::ranges::count_if(arguments_, has_criterion_ ? &Argument::required : &Argument::takes_tensor);
  return count > std::max<size_t>(inputs, 1) && !argument_named(last_name);
}

// Says so, if the model has an argument that the column could have been meant for.
void Columns::leave_out(const std::string& target, size_t inputs) const {
  const size_t places = std::ranges::count_if(arguments_, &Argument::takes_tensor);
  if (!first_names_ && inputs < places)
    note("taking column " + target + " for the target, and leaving it out");
}

// The first `count` columns.
Arrangement Columns::in_order(const Listing& file, size_t count) const {
  if (!file.ordered && file.entries.size() > 1) {
    std::vector<std::string> wanted;
    for (const Argument& argument : arguments_) {
      if (argument.takes_tensor) wanted.push_back(argument.name);
    }
    throw std::runtime_error("its columns (" + names_in(file) +
                             ") have no order, and are not named as the model's arguments (" +
                             joined(wanted) + "); give the order with --columns, the target last");
  }
  const std::vector<size_t> columns = counting(count);
  if (file.names.empty()) return {columns, columns};
  for (size_t slot = 0; slot + has_target_ < count && slot < arguments_.size(); ++slot) {
    if (argument_named(file.names[slot]).value_or(slot) == slot) continue;
    throw std::runtime_error("its column '" + file.names[slot] + "' would go to the model's argument '" +
                             arguments_[slot].name + "'; give the order with --columns, the target last");
  }
  return {columns, columns};
}

// Nothing, unless the arguments' names settle where all of `columns` go.
std::optional<Arrangement> Columns::by_arguments(const Listing& file,
                                                 const std::vector<size_t>& columns) const {
  std::map<size_t, size_t> column_in;
  std::vector<size_t> others;
  for (const size_t column : columns) {
    const std::optional<size_t> slot = argument_named(file.names[column]);
    if (!slot || !column_in.emplace(*slot, column).second) others.push_back(column);
  }
  if (others.size() > 1 || (has_target_ && others.empty())) return std::nullopt;
  const size_t inputs = column_in.empty() ? 0 : column_in.rbegin()->first + 1;
  if (!others.empty()) {
    // A model that computes its own loss takes the target too. After a skipped argument, it is not clear
    // where.
    if (!has_target_ && inputs != column_in.size()) return std::nullopt;
    column_in[inputs] = others.front();
  }
  for (size_t slot = 0; slot < arguments_.size(); ++slot) {
    if (arguments_[slot].required && (!column_in.contains(slot) || (has_target_ && slot == inputs)))
      return std::nullopt;
  }
  Arrangement arrangement;
  for (const auto& [slot, column] : column_in) {
    arrangement.columns.push_back(column);
    arrangement.slots.push_back(slot);
  }
  return arrangement;
}

std::optional<size_t> Columns::argument_named(const std::string& name) const {
  for (size_t slot = 0; slot < arguments_.size(); ++slot) {
    if (arguments_[slot].takes_tensor && arguments_[slot].name == name) return slot;
  }
  return std::nullopt;
}

}  // namespace scriptoptim
