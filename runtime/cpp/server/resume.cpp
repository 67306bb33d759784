#include "server/resume.h"

#include <algorithm>
#include <set>

#include "common/input_error.h"
#include "embed/engine.h"
#include "job/description.h"

namespace scriptoptim::server {
namespace {

// The other fields of a description are what no step and no call of a trainer's can change.
const std::set<std::string> kChanging = {"format", "torch",   "kernel", "last_step",
                                         "steps",  "skipped", "groups", "names"};

// As Python's user wrote it.
std::string in_words(const std::string& json) {
  const Description::Fields words = {{"null", "None"}, {"true", "True"}, {"false", "False"}};
  return words.contains(json) ? words.at(json) : json.starts_with('"') ? JsonReader(json).string() : json;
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
  if (!std::ranges::equal(Engine(original.module()).param_names(), Engine(resumed.module()).param_names(),
                          agree))
    return "their parameters differ in name";
  const Description found(resumed), wanted(original);
  if (found.group_sizes != wanted.group_sizes) return "their parameters are in different groups";
  if (resumed.is_job() != original.is_job()) return resumed.is_job() ? "it is a job" : "it holds no model";
  for (const auto& [name, own] : found.fields) {
    const auto other = wanted.fields.find(name);
    if (!kChanging.contains(name) && other != wanted.fields.end() && other->second != own)
      return c10::str("its ", name, " is ", in_words(own), ", not ", in_words(other->second));
  }
  return "";
}

}  // namespace

void check_is_checkpoint_of(const std::string& path, const Optimizer& resumed,
                            const std::string& checkpoint) {
  const Optimizer original = as_input_error([&] { return Optimizer(path, {Kernel::Portable, c10::kCPU}); });
  if (const std::string cause = first_difference(resumed, original); !cause.empty())
    throw InputError(checkpoint + " is not a checkpoint of " + path + ": " + cause);
}

}  // namespace scriptoptim::server
