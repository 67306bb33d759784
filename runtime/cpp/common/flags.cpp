#include "common/flags.h"

#include <algorithm>
#include <charconv>

#include "common/input_error.h"
#include "common/output.h"

namespace scriptoptim {
namespace {

bool lists(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

}  // namespace

Flags::Flags(const std::vector<std::string>& args, const std::string& file_name,
             std::vector<std::string> valued, const std::vector<std::string>& switches) {
  std::vector<std::string> known = std::move(valued);
  known.insert(known.end(), switches.begin(), switches.end());
  known.insert(known.end(), {"--kernel", "--device", "--threads"});
  for (size_t i = 0; i < args.size(); ++i) {
    const std::string& arg = args[i];
    if (!arg.starts_with('-')) {
      if (!file_.empty())
        throw InputError("unexpected argument '" + arg + "': " + file_name + " is " + file_);
      file_ = arg;
      continue;
    }
    const size_t equals = arg.find('=');
    const std::string flag = arg.substr(0, equals);
    if (!lists(known, flag)) throw InputError("unknown flag " + flag + "; the flags are " + joined(known));
    std::string value;
    if (lists(switches, flag)) {
      if (equals != arg.npos) throw InputError(flag + " takes no value");
    } else {
      if (equals != arg.npos) {
        value = arg.substr(equals + 1);
      } else if (i + 1 < args.size() && !args[i + 1].starts_with("--")) {
        value = args[++i];
      }
      if (value.empty()) throw InputError(flag + " needs a value");
    }
    values_[flag].push_back(value);
  }
  if (file_.empty()) throw InputError(file_name + " is missing; see scriptoptim-run --help");
}

std::vector<std::string> Flags::texts(const std::string& flag) const {
  return has(flag) ? values_.at(flag) : std::vector<std::string>();
}

std::optional<std::string> Flags::text(const std::string& flag) const {
  return has(flag) ? std::optional(values_.at(flag).back()) : std::nullopt;
}

std::string Flags::required(const std::string& flag) const {
  if (!has(flag)) throw InputError(flag + " is missing; see scriptoptim-run --help");
  return values_.at(flag).back();
}

std::string Flags::choice(const std::string& flag, const std::vector<std::string>& choices) const {
  const std::string value = text(flag).value_or(choices.front());
  if (!lists(choices, value))
    throw InputError(flag + " is '" + value + "', but must be one of " + joined(choices));
  return value;
}

int64_t Flags::integer(const std::string& flag, int64_t fallback, int64_t least, int64_t most) const {
  if (!has(flag)) return fallback;
  const std::string& digits = values_.at(flag).back();
  const char* last = digits.data() + digits.size();
  int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), last, value);
  if (error == std::errc() && end == last && least <= value && value <= most) return value;
  const bool bounded = most < std::numeric_limits<int64_t>::max() || error == std::errc::result_out_of_range;
  throw InputError(flag + " is '" + digits + "', but must be a whole number from " + std::to_string(least) +
                   (bounded ? " to " + std::to_string(most) : " up"));
}

}  // namespace scriptoptim
