// What the C++ programs ask of an artifact besides its public methods. The accessors are in
// scripted/engine.py.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <string>
#include <vector>

#include "embed/old_formats.h"

namespace scriptoptim {

class Engine {
 public:
  // That of a job, or the artifact itself. A job may hold an engine of an older format than its own.
  explicit Engine(const torch::jit::Module& artifact)
      : module_(artifact.hasattr("engine") ? artifact.attr("engine").toModule() : artifact),
        old_(old::is_old(module_)) {}

  const torch::jit::Module& module() const { return module_; }

  // The modules that have the rules' graphs and take their kernels, and the rules' names.
  std::vector<torch::jit::Module> parts() const {
    if (old_) return old::parts_of(module_);
    std::vector<torch::jit::Module> parts;
    for (const torch::jit::Module& part : module_.attr("parts").toModule().children()) parts.push_back(part);
    return parts;
  }
  std::vector<std::string> rule_names() const {
    return strings(old_ ? old::rule_names(module_) : ask("_rule_names"));
  }

  // The place among those of the part that has this group.
  size_t part_of(size_t group) const {
    size_t place = 0;
    for (const torch::jit::Module& part : parts()) {
      const c10::IValue store = old_ ? part.attr("store") : part.attr("part").toObjectRef().getAttr("store");
      const size_t groups = store.toObjectRef().getAttr("options").toListRef().size();
      if (group < groups) break;
      group -= groups;
      ++place;
    }
    return place;
  }

  std::vector<at::Tensor> params() const { return ask("params").toTensorVector(); }
  // They are empty unless the optimizer was given named parameters.
  std::vector<std::string> param_names() const {
    return strings(old_ ? old::joined(module_, "names") : ask("_param_names"));
  }
  // For each parameter, a dict of its live tensors.
  c10::impl::GenericList states() const {
    return (old_ ? old::joined(module_, "state") : ask("_states")).toList();
  }

  int64_t steps() const { return old_ ? old::steps(module_) : ask("_steps").toInt(); }
  // Whether its rule evaluates the loss itself, as LBFGS does.
  bool searches() const {
    return old_ ? !module_.attr("search", c10::IValue()).isNone() : ask("_searches").toBool();
  }
  // Whether its rule is wrong unless it has all the parameters. Format 1 has no such rule.
  bool sums_over_all() const { return old::format_of(module_) > 1 && ask("_sums_over_all").toBool(); }
  // Whether the portable kernel would take thousands of launches.
  bool needs_cuda_kernel() const { return !old_ && ask("_draws_random_bits").toBool(); }
  bool in_backward() const { return !old_ && ask("_in_backward").toBool(); }
  // The next three are for an engine that is `in_backward`. See scripted/step/early_step.py.
  std::vector<int64_t> early_sizes() const { return ask("_early_sizes").toIntVector(); }
  bool has_stepped_early() const { return ask("_has_stepped_early").toBool(); }
  void step_early(const c10::IValue& grads) const { ask("_step_early", {grads}); }
  // "min" or "max", or nothing if there is no schedule.
  std::string watched_metric() const {
    return old_ ? old::watched_metric(module_) : ask("_watched_metric").toStringRef();
  }

  // Throws unless the optimizer could have been built with that value, and would keep it.
  void check_setting(int64_t group, const std::string& name, double value) const {
    old_ ? old::check_setting(module_, group, name, value)
         : void(ask("_check_setting", {group, name, value}));
  }

  // Marks parameters that share memory.
  void tie(const std::vector<int64_t>& indices) const {
    old_ ? old::tie(module_, indices) : void(ask("_tie", {indices}));
  }

  std::vector<torch::jit::Module> lock_owners() const {
    return old_ ? old::lock_owners(module_) : std::vector{module_.attr("shared").toModule()};
  }

 private:
  c10::IValue ask(const char* method, std::vector<c10::IValue> arguments = {}) const {
    return module_.get_method(method)(std::move(arguments));
  }

  static std::vector<std::string> strings(const c10::IValue& list) {
    std::vector<std::string> all;
    for (const c10::IValue& item : list.toListRef()) all.push_back(item.toStringRef());
    return all;
  }

  torch::jit::Module module_;
  bool old_;
};

inline c10::impl::GenericDict host_state(const torch::jit::Module& artifact) {
  return artifact.attr("host_state").toGenericDict();
}

}  // namespace scriptoptim
