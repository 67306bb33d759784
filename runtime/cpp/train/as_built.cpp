#include "train/as_built.h"

#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>
#include <map>
#include <set>

#include "embed/engine.h"
#include "job/description.h"

namespace scriptoptim {
namespace {

// These follow scripted/rules/derived.py and the classes' specs. No file holds those, nor which of its
// options were given and which were worked out.

// Options that a constructor has used up, and numbers that a rule keeps for itself.
const std::map<std::string, std::set<std::string>> kSettled = {
    {"Prodigy", {"d0", "slice_p", "d", "d_max", "d_hat", "d_last", "d_numerator", "d_denom", "dlr", "k"}},
    {"ScheduleFreeAdamW", {"k", "train_mode", "weight_sum", "lr_max", "scheduled_lr"}},
};

struct Follower {
  std::string_view rule;
  std::string name;
  std::string source;
  // It has an effect only while none of these is 0.
  std::vector<std::string> switches;
};

const Follower kFollowers[] = {
    {"Lion", "max_lr", "lr", {"decouple_lr", "weight_decay"}},
    {"StableAdamW", "max_lr", "lr", {"decouple_lr", "weight_decay"}},
    {"LAMB", "max_lr", "lr", {"corrected_weight_decay", "weight_decay"}},
    {"LBFGS", "max_eval", "max_iter", {}},
};

bool mentions(torch::jit::Block& block, const std::string& name) {
  for (torch::jit::Node* node : block.nodes()) {
    if (node->kind() == c10::prim::Constant &&
        torch::jit::toIValue(node->output()).value_or(c10::IValue()) == name)
      return true;
    if (std::ranges::any_of(node->blocks(), [&](torch::jit::Block* inner) { return mentions(*inner, name); }))
      return true;
  }
  return false;
}

bool reads(const torch::jit::Method& method, const std::string& name) {
  const auto graph = method.graph()->copy();
  torch::jit::Inline(*graph);
  return mentions(*graph->block(), name);
}

// As Adagrad's initial_accumulator_value, and Rprop's lr.
bool only_starts_the_state(const torch::jit::Module& part, const std::string& name) {
  const auto init = part.find_method("_init");
  if (!init) return name == "initial_accumulator_value";  // Format 1.
  return reads(*init, name) && !reads(part.get_method("_update"), name);
}

}  // namespace

void check_as_built(const Optimizer& job, int64_t group, const std::string& name, const Settings& settings) {
  const Engine engine(job.module());
  const size_t place = engine.part_of(group);
  const std::string rule = engine.rule_names()[place];
  const Description::Fields options = Description(job).options[group];
  const auto is_on = [&](const std::string& option) {
    return options.contains(option) && job.get_option(group, option) != 0;
  };

  if (kSettled.contains(rule) && kSettled.at(rule).contains(name))
    throw std::runtime_error(rule +
                             " settles it when it is built, or as it steps; save the job with another");
  const auto has_entries = [](const c10::IValue& state) { return !state.toGenericDict().empty(); };
  if (only_starts_the_state(engine.parts()[place], name) &&
      std::ranges::any_of(engine.states().vec(), has_entries))
    throw std::runtime_error(
        rule + " only starts its state from it, and the job has its state; save the job with another");
  for (const auto& [owner, follower, source, switches] : kFollowers) {
    if (owner != rule || !std::ranges::all_of(switches, is_on) ||
        settings.contains(c10::str(group, ".", follower)))
      continue;
    if (name == source || (!switches.empty() && name == switches.front())) {
      throw std::runtime_error(c10::str(rule, "'s ", follower, " may have been worked out from ", source,
                                        "; give --set ", follower, "=VALUE too"));
    }
  }
  if ((rule == "SGD" || rule == "LARS") && is_on("nesterov") && (!is_on("momentum") || is_on("dampening")))
    throw std::runtime_error("nesterov needs a momentum above 0 and no dampening");
}

}  // namespace scriptoptim
