// Answers for an engine of format 1 or 2, which lacks the accessors, from its attributes. See engine.h.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <algorithm>
#include <set>
#include <string>
#include <vector>

namespace scriptoptim::old {

using torch::jit::Module;

inline int64_t format_of(const Module& engine) { return engine.attr("format").toInt(); }
inline bool is_old(const Module& engine) { return format_of(engine) < 3; }

// A combination's parts are whole engines. Any other engine is its own one part.
inline std::vector<Module> parts_of(const Module& engine) {
  if (!engine.hasattr("parts")) return {engine};
  std::vector<Module> parts;
  for (const Module& part : engine.attr("parts").toModule().children()) parts.push_back(part);
  return parts;
}

inline c10::IValue stored(const Module& part, const char* name) {
  return part.attr("store").toObjectRef().getAttr(name);
}

// One of the stores' lists, through all parts.
inline c10::IValue joined(const Module& engine, const char* name) {
  const c10::impl::GenericList all(stored(parts_of(engine).front(), name).toList().elementType());
  for (const Module& part : parts_of(engine)) all.append(stored(part, name).toList());
  return all;
}

inline c10::IValue rule_names(const Module& engine) {
  c10::List<std::string> names;
  for (const Module& part : parts_of(engine))
    names.push_back(stored(part, "traits").toTupleRef().elements()[0].toStringRef());
  return names;
}

inline int64_t steps(const Module& engine) {
  int64_t most = 0;
  for (const Module& part : parts_of(engine)) most = std::max(most, stored(part, "steps").toInt());
  return most;
}

inline std::string watched_metric(const Module& engine) {
  std::string wanted;
  for (const Module& part : parts_of(engine)) {
    if (part.attr("schedule").isNone()) continue;
    const torch::jit::Object schedule(part.attr("schedule").toObject());
    if (schedule.hasattr("maximize"))
      return schedule.attr("maximize").toBool() ? "max" : "min";  // A plateau.
    wanted = "min";
  }
  return wanted;
}

// These files do not hold their rules' ranges, so it goes by what every built-in rule means by a name.
inline void check_setting(const Module& engine, size_t group, const std::string& name, double value) {
  const std::vector<Module> parts = parts_of(engine);
  auto part = parts.begin();
  for (; group >= stored(*part, "options").toListRef().size(); ++part)
    group -= stored(*part, "options").toListRef().size();
  const c10::IValue schedule = part->attr("schedule");
  const c10::IValue stages =
      schedule.isNone() ? schedule : torch::jit::Object(schedule.toObject()).attr("stages", c10::IValue());
  for (const c10::IValue& stage : stages.isList() ? stages.toListRef() : c10::ArrayRef<c10::IValue>()) {
    // Only CyclicLR's and OneCycleLR's curves have this attribute. Format 1 keeps its base rates apart from
    // the options.
    const torch::jit::Object curve(stage.toObjectRef().getAttr("curve").toObject());
    if ((curve.hasattr("momentum") && (name == "lr" || name == curve.attr("momentum").toStringRef())) ||
        (format_of(engine) == 1 && (name == "lr" || name == "initial_lr")))
      throw std::runtime_error("the job's schedule sets " + name + " by itself; save the job with another");
  }
  const std::set<std::string> not_negative = {"lr",           "initial_lr", "max_lr",  "min_lr",
                                              "weight_decay", "eps",        "momentum"};
  if (not_negative.contains(name) && value < 0) throw std::runtime_error(name + " must be at least 0");
  if ((name == "beta1" || name == "beta2" || name == "beta3") && !(0 <= value && value < 1))
    throw std::runtime_error(name + " must be at least 0 and below 1");
}

// Format 1 cannot be told.
inline void tie(const Module& engine, const std::vector<int64_t>& indices) {
  int64_t first = 0;
  for (const Module& part : format_of(engine) == 2 ? parts_of(engine) : std::vector<Module>()) {
    const c10::List<bool> tied = stored(part, "tied").toBoolList().copy();
    for (const int64_t index : indices) {
      if (index >= first && index - first < std::ssize(tied)) tied.set(index - first, true);
    }
    part.get_method("_set_tied")({tied});
    first += std::ssize(tied);
  }
}

// The modules that have a lock. Format 1's is its kernel's.
inline std::vector<Module> lock_owners(const Module& engine) {
  std::vector<Module> owners = format_of(engine) == 2 ? parts_of(engine) : std::vector<Module>();
  if (engine.hasattr("parts")) owners.push_back(engine);
  return owners;
}

}  // namespace scriptoptim::old
