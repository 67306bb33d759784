// What hosts read of an artifact besides its methods. Every format has these attributes.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

namespace scriptoptim {

// The engine of a job, or the artifact itself. It may be a combination, which has no store and no kernels.
inline torch::jit::Module engine_of(const torch::jit::Module& artifact) {
  return artifact.hasattr("engine") ? artifact.attr("engine").toModule() : artifact;
}

// The plain engines of a combination, or the one engine.
inline std::vector<torch::jit::Module> parts_of(const torch::jit::Module& artifact) {
  const torch::jit::Module engine = engine_of(artifact);
  if (!engine.hasattr("parts")) return {engine};
  std::vector<torch::jit::Module> parts;
  for (const torch::jit::Module& part : engine.attr("parts").toModule().children()) parts.push_back(part);
  return parts;
}

// An attribute of scripted/state/store.py. Of a combination it is the parts' lists joined, the greatest of
// their counts, or else the first part's. The numbers in "groups" and "firsts" stay each part's own.
inline c10::IValue stored(const torch::jit::Module& artifact, const std::string& name) {
  c10::IValue all;
  for (const torch::jit::Module& part : parts_of(artifact)) {
    const c10::IValue own = part.attr("store").toObjectRef().getAttr(name);
    if (all.isNone()) {
      all = own;
    } else if (own.isInt()) {
      all = std::max(all.toInt(), own.toInt());
    } else if (own.isList()) {
      c10::impl::GenericList both = all.toList().copy();
      both.append(own.toList());
      all = both;
    }
  }
  return all;
}

// One for each parameter. They are empty unless the optimizer was given named parameters.
inline std::vector<std::string> param_names(const torch::jit::Module& artifact) {
  std::vector<std::string> names;
  const c10::IValue list = stored(artifact, "names");
  for (const c10::IValue& name : list.toListRef()) names.push_back(name.toStringRef());
  return names;
}

inline std::string rule_name(const torch::jit::Module& artifact) {
  std::string name;
  for (const torch::jit::Module& part : parts_of(artifact))
    name += (name.empty() ? "" : "+") + stored(part, "traits").toTupleRef().elements()[0].toStringRef();
  return name;
}

// None if there is none. Of a combination's, one that follows a metric comes first.
inline c10::IValue schedule_of(const torch::jit::Module& artifact) {
  c10::IValue found;
  for (const torch::jit::Module& part : parts_of(artifact)) {
    const c10::IValue own = part.attr("schedule");
    if (!own.isNone() && torch::jit::Object(own.toObject()).hasattr("maximize")) return own;
    if (found.isNone()) found = own;
  }
  return found;
}

struct KernelCounts {
  int64_t native = 0;
  int64_t portable = 0;
};

// How many parameters each kernel stepped last time. Format 1 does not count them.
inline std::optional<KernelCounts> kernel_counts(const torch::jit::Module& artifact) {
  KernelCounts all;
  for (const torch::jit::Module& part : parts_of(artifact)) {
    const torch::jit::Object kernels(part.attr("kernels").toObject());
    if (!kernels.hasattr("last_step")) return std::nullopt;
    const auto counts = kernels.attr("last_step").toTuple();
    all.native += counts->elements()[0].toInt();
    all.portable += counts->elements()[1].toInt();
  }
  return all;
}

inline c10::impl::GenericDict host_state(const torch::jit::Module& artifact) {
  return artifact.attr("host_state").toGenericDict();
}

}  // namespace scriptoptim
