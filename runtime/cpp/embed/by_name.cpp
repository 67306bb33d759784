// Optimizer::make, on the modules that `scriptoptim build --sdk` has saved. See scripted/by_name.py.
#include <c10/core/InferenceMode.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <set>
#include <unordered_map>

#include "embed/archive.h"
#include "embed/binding.h"
#include "embed/engine.h"
#include "embed/fingerprint.h"
#include "embed/gpu_backend.h"
#include "embed/kernel_file.h"
#include "embed/libtorch_version.h"
#include "embed/message.h"
#include "embed/optimizer.h"

namespace scriptoptim {
namespace by_name {
namespace {

using Numbers = c10::Dict<std::string, double>;

std::filesystem::path folder() { return library_folder() / "rules"; }

// Loading compiles the module's script, so each is loaded once. They are never freed, as torch may end first.
torch::jit::Module saved(const std::string& name) {
  static std::mutex mutex;
  static auto& loaded = *new std::unordered_map<std::string, torch::jit::Module>;
  const std::lock_guard lock(mutex);
  if (!loaded.contains(name)) {
    const std::string path = folder() / (name + ".pt");
    open_archive(path);
    loaded.emplace(name, torch::jit::load(path));
  }
  return loaded.at(name);
}

void check_rule(const std::string& rule) {
  std::set<std::string> known;
  std::error_code error;
  for (const auto& file : std::filesystem::directory_iterator(folder() / "options", error))
    known.insert(file.path().stem());
  if (known.empty()) {
    throw Error("cannot make " + rule + ": " + folder().string() +
                " holds no rules; link to the library that `scriptoptim build --sdk DIR` makes");
  }
  if (!known.contains(rule))
    throw Error("there is no optimizer '" + rule + "'; there are " + c10::Join(", ", known));
}

Numbers numbers(const Options& options) {
  Numbers all;
  for (const auto& [name, value] : options) all.insert(name, value);
  return all;
}

void flatten(const Schedule& schedule, const c10::impl::GenericList& tree) {
  Numbers single;
  c10::Dict<std::string, c10::List<double>> lists;
  c10::Dict<std::string, std::string> words;
  for (const auto& [name, argument] : schedule.arguments) {
    if (const auto* number = std::get_if<double>(&argument.value)) single.insert(name, *number);
    if (const auto* list = std::get_if<std::vector<double>>(&argument.value))
      lists.insert(name, c10::List<double>(*list));
    if (const auto* word = std::get_if<std::string>(&argument.value)) words.insert(name, *word);
  }
  const auto inner = static_cast<int64_t>(schedule.schedulers.size());
  tree.push_back(c10::ivalue::Tuple::create({schedule.name, single, lists, words, inner}));
  for (const Schedule& each : schedule.schedulers) flatten(each, tree);
}

c10::IValue make_schedule(const Schedule& schedule, const c10::IValue& options) {
  const torch::jit::Method maker = saved("schedules").get_method("forward");
  const c10::impl::GenericList tree(maker.function().getSchema().arguments().at(1).type()->containedType(0));
  flatten(schedule, tree);
  return maker({tree, options});
}

// The parameters of all groups, as the engine takes them.
struct Listed {
  std::vector<at::Tensor> params;
  std::vector<int64_t> groups;
  c10::List<std::string> names;

  explicit Listed(const std::vector<Group>& all) {
    std::unordered_map<const c10::TensorImpl*, size_t> places;
    for (size_t number = 0; number < all.size(); ++number) {
      const Group& group = all[number];
      if (!group.names.empty() && group.names.size() != group.params.size()) {
        throw Error(c10::str("group ", number, " has ", group.names.size(), " names for ",
                             group.params.size(), " parameters"));
      }
      for (size_t i = 0; i < group.params.size(); ++i) {
        const at::Tensor& param = group.params[i];
        const std::string label = c10::str("parameter ", params.size());
        if (!param.defined()) throw Error(label + " is an undefined tensor");
        if (!param.is_leaf() && !param.retains_grad())
          throw Error(label + " is not a leaf, so it gets no gradient");
        if (const auto [first, fresh] = places.emplace(param.unsafeGetTensorImpl(), params.size()); !fresh)
          throw Error(c10::str(label, " is parameter ", first->second, " again"));
        std::string name = group.names.empty() ? "" : group.names[i];
        // They go into one-line messages, and into JSON.
        std::ranges::replace_if(name, [](unsigned char letter) { return letter < ' '; }, ' ');
        params.push_back(param);
        groups.push_back(static_cast<int64_t>(number));
        names.push_back(name);
      }
    }
    if (params.empty()) throw Error("the optimizer got no parameters");
  }
};

torch::jit::Module make_engine(const std::string& rule, const std::vector<Group>& groups,
                               const Options& options, const Schedule& schedule) {
  check_rule(rule);
  const Listed listed(groups);
  if (!std::ranges::all_of(listed.params, &at::Tensor::is_cpu)) load_gpu_backend();
  const bool scheduled =
      !schedule.name.empty() || !schedule.arguments.empty() || !schedule.schedulers.empty();
  c10::List<Numbers> own;
  for (const Group& group : groups) own.push_back(numbers(group.options));
  // These methods run once for an optimizer, and optimising them takes far longer than that.
  const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
  torch::jit::Module maker = saved("options/" + rule);
  const auto plan = maker.forward({numbers(options), own, scheduled}).toTuple()->elements().vec();
  const c10::IValue &all_options = plan[1],
                    made = scheduled ? make_schedule(schedule, all_options) : c10::IValue();

  // See scripted/editor.py.
  torch::jit::Module editor = saved("engines/" + plan[0].toStringRef()).deepcopy();
  const Engine engine(editor);
  fingerprint(
      engine.parts().front());  // First, since a function that the rule calls stays as it was first inlined.
  if (engine.searches() && groups.size() != 1)
    throw Error(c10::str(rule, " takes one parameter group, but got ", groups.size()));
  editor.run_method("configure", plan[2]);
  editor.run_method("set_schedule", made);
  editor.run_method("start", listed.params, listed.groups, listed.names, all_options, maker.attr("eager"));
  tie_overlapping(editor);
  return engine.module();
}

}  // namespace
}  // namespace by_name

Optimizer Optimizer::make(const std::string& rule, const std::vector<Group>& groups, const Options& options,
                          const Schedule& schedule, Kernel kernel) {
  check_libtorch();
  return with_plain_errors([&] {
    const c10::InferenceMode off(false);  // The engine's own tensors must be ones that any step can write.
    return Optimizer(by_name::make_engine(rule, groups, options, schedule), kernel, rule);
  });
}

}  // namespace scriptoptim
