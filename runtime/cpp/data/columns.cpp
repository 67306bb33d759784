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

bool names_a_target(const std::string& name) {
  constexpr std::string_view kUsual[] = {"label", "labels", "target", "targets", "y"};
  return std::ranges::count(kUsual, name) > 0;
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
    asked_target_ = asked_.back();
    asked_.pop_back();
  }
}

Columns Columns::with_spare() const {
  Columns more = *this;
  more.takes_spare_ = true;
  return more;
}

Arrangement Columns::arrange(const Listing& file, bool held_out) {
  Arrangement found = without_spare(file, held_out);
  if (!takes_spare_) return found;
  if (file.names.empty() && found.columns.size() == file.entries.size())
    throw std::runtime_error("it lacks the column " + *spare_ + " of the first --data");
  found.columns.push_back(file.names.empty()
                              ? found.columns.size()
                              : columns_named(file, {spare_name_}, "the first --data").front());
  found.slots.push_back(found.slots.back() + 1);
  return found;
}

Arrangement Columns::without_spare(const Listing& file, bool held_out) {
  if (asked_target_ && has_column(file, *asked_target_))
    leave_out(file, columns_named(file, {*asked_target_}, "--columns").front(), asked_.size());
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

Arrangement Columns::by_itself(const Listing& whole) {
  const std::vector<size_t> kept = without_extras(whole);
  Listing file{{}, {}, whole.ordered};
  for (const size_t column : kept) {
    file.entries.push_back(whole.entries[column]);
    if (!whole.names.empty()) file.names.push_back(whole.names[column]);
  }
  const bool wants_all = wanted_ == Wanted::All;
  const auto named =
      wants_all && !file.names.empty() ? by_arguments(file, counting(kept.size())) : std::nullopt;
  Arrangement found = named ? *named : wants_all ? in_order(file, kept.size()) : inputs_by_itself(file);
  for (size_t& column : found.columns) column = kept[column];
  return found;
}

// A dict may hold a vocabulary or a version beside its columns. What is no tensor, but may have been meant
// for an argument or as the target, is kept, so that it is refused and not lost.
std::vector<size_t> Columns::without_extras(const Listing& file) const {
  if (file.names.empty()) return counting(file.entries.size());
  std::vector<size_t> columns, with_arrays;
  for (size_t i = 0; i < file.names.size(); ++i) {
    const Entry& entry = file.entries[i];
    const bool is_column = (entry.is_column() && !file.names[i].empty()) || argument_named(file.names[i]) ||
                           (entry.is_array && names_a_target(file.names[i]));
    if (is_column) columns.push_back(i);
    if (is_column || entry.is_column() || entry.is_array) with_arrays.push_back(i);
  }
  if (with_arrays.empty()) return counting(file.entries.size());
  const auto is_an_argument = [&](size_t i) { return argument_named(file.names[i]).has_value(); };
  const bool needs_target = has_criterion_ && (has_target_ || !std::ranges::all_of(columns, is_an_argument));
  return columns.size() >= places() + needs_target ? columns : with_arrays;
}

Arrangement Columns::inputs_by_itself(const Listing& file) {
  std::vector<size_t> known, others;
  for (size_t column = 0; column < file.names.size(); ++column)
    (argument_named(file.names[column]) ? known : others).push_back(column);
  if (const auto named = known.empty() || others.size() > 1 ? std::nullopt : by_arguments(file, known)) {
    if (!others.empty()) leave_out(file, others.front(), known.size());
    return *named;
  }
  const size_t count = file.entries.size();
  const bool has_one = ends_in_a_target(count, file.names.empty() ? "" : file.names.back());
  if (has_one) leave_out(file, count - 1, count - 1);
  return in_order(file, count - has_one);
}

// A column that could also fill an optional argument is the target, as in training, unless it has that name.
bool Columns::ends_in_a_target(size_t count, const std::string& last_name) const {
  const auto inputs =
      std::ranges::count_if(arguments_, has_criterion_ ? &Argument::required : &Argument::takes_tensor);
  return count > std::max<size_t>(inputs, 1) && !argument_named(last_name);
}

void Columns::leave_out(const Listing& file, size_t column, size_t inputs) {
  const std::string name = file.names.empty() ? "" : file.names[column];
  if (spare_ || inputs >= places() || names_a_target(name)) return;
  spare_ = file.names.empty() ? std::to_string(column) : in_quotes(name);
  spare_name_ = name;
}

size_t Columns::places() const { return std::ranges::count_if(arguments_, &Argument::takes_tensor); }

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
