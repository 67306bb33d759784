#include "server/resume.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/input_error.h"
#include "embed/engine.h"

namespace scriptoptim::server {
namespace {

// What no step and no call of a trainer's can change.
std::vector<std::pair<std::string, std::string>> settings_of(const Optimizer& artifact) {
  std::vector<std::pair<std::string, std::string>> settings = {
      {"rule", rule_name(artifact.module())},
      {"kind", artifact.is_job() ? "job" : "optimizer"},
  };
  for (const torch::jit::Module& part : parts_of(artifact.module())) {
    const c10::IValue schedule = part.attr("schedule"), recipe = stored(part, "recipe");
    settings.emplace_back("schedule",
                          schedule.isNone()
                              ? "None"
                              : torch::jit::Object(schedule.toObject()).run_method("name").toStringRef());
    size_t field = 0;
    for (const char* name : {"max_grad_norm", "skip_nonfinite", "master_weights"})
      settings.emplace_back(name, c10::str(recipe.toTupleRef().elements()[field++]));
  }
  return settings;
}

// The group of each parameter, part by part.
std::vector<std::vector<int64_t>> groups_of(const Optimizer& artifact) {
  std::vector<std::vector<int64_t>> groups;
  for (const torch::jit::Module& part : parts_of(artifact.module()))
    groups.push_back(stored(part, "groups").toIntVector());
  return groups;
}

// Empty if there is none.
std::string first_difference(const Optimizer& resumed, const Optimizer& original) {
  const auto alike = [](const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes() && a.scalar_type() == b.scalar_type();
  };
  if (!std::ranges::equal(original.params(), resumed.params(), alike))
    return "their parameters differ in number, shape or dtype";
  const auto agree = [](const std::string& a, const std::string& b) {
    return a.empty() || b.empty() || a == b;
  };
  if (!std::ranges::equal(param_names(original.module()), param_names(resumed.module()), agree))
    return "their parameters differ in name";
  if (groups_of(original) != groups_of(resumed)) return "their parameters are in different groups";
  const auto found = settings_of(resumed), wanted = settings_of(original);
  const auto [own, other] = std::ranges::mismatch(found, wanted);
  return own == found.end() ? "" : c10::str("its ", own->first, " is ", own->second, ", not ", other->second);
}

}  // namespace

void check_is_checkpoint_of(const std::string& path, const Optimizer& resumed,
                            const std::string& checkpoint) {
  const Optimizer original = as_input_error([&] { return Optimizer(path, {Kernel::Portable, c10::kCPU}); });
  if (const std::string cause = first_difference(resumed, original); !cause.empty())
    throw InputError(checkpoint + " is not a checkpoint of " + path + ": " + cause);
}

}  // namespace scriptoptim::server
