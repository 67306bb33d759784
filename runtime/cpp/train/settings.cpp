#include "train/settings.h"

#include <charconv>
#include <cmath>
#include <set>

#include "common/input_error.h"
#include "common/output.h"
#include "embed/engine.h"

namespace scriptoptim {
namespace {

struct OptionGroup {
  std::set<std::string> names;
  // Whether a schedule derives the rate from initial_lr.
  bool has_base_rate = false;
  // The options that a schedule would overwrite, whatever they were set to.
  std::set<std::string> dictated;
};

std::vector<OptionGroup> option_groups(const Optimizer& job) {
  std::vector<OptionGroup> groups;
  for (const torch::jit::Module& part : parts_of(job.module())) {
    OptionGroup common;
    if (const c10::IValue schedule = part.attr("schedule"); !schedule.isNone()) {
      const c10::IValue stages = torch::jit::Object(schedule.toObject()).attr("stages", c10::IValue());
      common.has_base_rate = stages.isList();
      for (const c10::IValue& stage : stages.isList() ? stages.toListRef() : c10::ArrayRef<c10::IValue>()) {
        // Only CyclicLR's and OneCycleLR's curves have this attribute.
        const torch::jit::Object curve(stage.toObjectRef().getAttr("curve").toObject());
        if (curve.hasattr("momentum")) common.dictated.insert({"lr", curve.attr("momentum").toStringRef()});
      }
      // Format 1 keeps its base rates apart from the options.
      if (common.has_base_rate && job.module().attr("format").toInt() == 1)
        common.dictated.insert({"lr", "initial_lr"});
    }
    const c10::IValue options = stored(part, "options");
    for (const c10::IValue& group : options.toListRef()) {
      groups.push_back(common);
      for (const auto& option : group.toGenericDict()) groups.back().names.insert(option.key().toStringRef());
    }
  }
  return groups;
}

template <typename Number>
std::optional<Number> parsed(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

double setting_value(const std::string& name, const std::string& text) {
  if (text == "true" || text == "True") return 1;
  if (text == "false" || text == "False") return 0;
  const std::optional<double> value = parsed<double>(text);
  if (!value || !std::isfinite(*value))
    throw std::runtime_error("the value must be a finite number, true or false");
  // What every rule means by these names.
  const std::set<std::string> not_negative = {"lr",           "initial_lr", "max_lr",  "min_lr",
                                              "weight_decay", "eps",        "momentum"};
  if (not_negative.contains(name) && *value < 0) throw std::runtime_error(name + " must be at least 0");
  if ((name == "beta1" || name == "beta2" || name == "beta3") && !(0 <= *value && *value < 1))
    throw std::runtime_error(name + " must be at least 0 and below 1");
  return *value;
}

void add_setting(const std::string& flag, const std::vector<OptionGroup>& groups, Settings& settings) {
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
    known.insert(groups[group].names.begin(), groups[group].names.end());
    if (!groups[group].names.contains(name)) continue;
    if (groups[group].dictated.contains(name))
      throw std::runtime_error("the job's schedule sets " + name + " by itself; save the job with another");
    settings[c10::str(group, ".", name)] = setting_value(name, flag.substr(equals + 1));
  }
  if (!known.contains(name))
    throw std::runtime_error("there is no option " + in_quotes(name) + "; there are " +
                             joined({known.begin(), known.end()}));
}

}  // namespace

Settings settings_of(const Optimizer& job, const std::vector<std::string>& flags) {
  Settings settings;
  const std::vector<OptionGroup> groups = flags.empty() ? std::vector<OptionGroup>() : option_groups(job);
  for (const std::string& flag : flags)
    as_input_error([&] { add_setting(flag, groups, settings); }, "--set " + flag + ": ");
  return settings;
}

void apply_settings(Optimizer& job, const Settings& wanted, Settings& applied) {
  if (wanted.empty()) return;
  const std::vector<OptionGroup> groups = option_groups(job);
  for (const auto& [key, value] : wanted) {
    if (applied.contains(key) && applied[key] == value) continue;
    applied[key] = value;
    const int64_t group = std::stoll(key);
    const std::string name = key.substr(key.find('.') + 1);
    if (name == "lr" && groups[group].has_base_rate && !wanted.contains(c10::str(group, ".initial_lr"))) {
      // The rate that the optimizer would have been built with, so a warm-up stays one.
      const double base = job.get_option(group, "initial_lr");
      job.set_option(group, "lr", base == 0 ? value : job.get_option(group, "lr") / base * value);
      job.set_option(group, "initial_lr", value);
    } else {
      job.set_option(group, name, value);
    }
  }
}

}  // namespace scriptoptim
