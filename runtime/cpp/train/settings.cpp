#include "train/settings.h"

#include <charconv>
#include <cmath>
#include <set>

#include "common/input_error.h"
#include "common/output.h"
#include "embed/engine.h"
#include "embed/message.h"
#include "job/description.h"
#include "train/as_built.h"

namespace scriptoptim {
namespace {

template <typename Number>
std::optional<Number> parsed(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

double setting_value(const std::string& text) {
  if (text == "true" || text == "True") return 1;
  if (text == "false" || text == "False") return 0;
  const std::optional<double> value = parsed<double>(text);
  if (!value || !std::isfinite(*value))
    throw std::runtime_error("the value must be a finite number, true or false");
  return *value;
}

void add_setting(const Optimizer& job, const std::string& flag, Settings& settings) {
  const std::vector<Description::Fields> groups = Description(job).options;
  const size_t equals = flag.find('=');
  if (equals == flag.npos) throw std::runtime_error("it must be OPTION=VALUE or GROUP.OPTION=VALUE");
  std::string name = flag.substr(0, equals);
  size_t first = 0, end = groups.size();
  if (const size_t dot = name.find('.'); dot != name.npos) {
    first = parsed<size_t>(name.substr(0, dot)).value_or(end);
    if (first >= end) throw std::runtime_error(c10::str("the group must be a number from 0 to ", end - 1));
    end = first + 1;
    name.erase(0, dot + 1);
  }
  std::set<std::string> known;
  for (size_t group = first; group < end; ++group) {
    for (const auto& option : groups[group]) known.insert(option.first);
    if (!groups[group].contains(name)) continue;
    const double value = settings[c10::str(group, ".", name)] = setting_value(flag.substr(equals + 1));
    with_plain_errors([&] { Engine(job.module()).check_setting(static_cast<int64_t>(group), name, value); });
  }
  if (!known.contains(name))
    throw std::runtime_error("there is no option " + in_quotes(name) + "; there are " +
                             joined({known.begin(), known.end()}));
}

}  // namespace

Settings settings_of(const Optimizer& job, const std::vector<std::string>& flags) {
  Settings settings;
  for (const std::string& flag : flags)
    as_input_error([&] { add_setting(job, flag, settings); }, "--set " + flag + ": ");
  return settings;
}

void apply_settings(Optimizer& job, const Settings& wanted, Settings& applied) {
  if (wanted.empty()) return;
  const std::vector<Description::Fields> groups = Description(job).options;
  std::vector<std::pair<int64_t, std::string>> changed;
  for (const auto& [key, value] : wanted) {
    if (applied.contains(key) && applied[key] == value) continue;
    applied[key] = value;
    const int64_t group = std::stoll(key);
    const std::string name = key.substr(key.find('.') + 1);
    const bool is_base_rate = name == "lr" && groups[group].contains("initial_lr") &&
                              !wanted.contains(c10::str(group, ".initial_lr"));
    const double before = job.get_option(group, is_base_rate ? "initial_lr" : name);
    if (before == value) continue;
    changed.emplace_back(group, name);
    if (is_base_rate) {
      // The rate that the optimizer would have been built with, so a warm-up stays one.
      if (before == 0)
        throw InputError(
            "--set lr: the job's schedule began at a rate of 0, which cannot be scaled; save the job with "
            "another");
      job.set_option(group, "lr", job.get_option(group, "lr") / before * value);
    }
    job.set_option(group, is_base_rate ? "initial_lr" : name, value);
  }
  for (const auto& change : changed)
    as_input_error([&] { check_as_built(job, change.first, change.second, wanted); },
                   "--set " + change.second + ": ");
}

}  // namespace scriptoptim
