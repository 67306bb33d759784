#include "embed/matching.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

namespace scriptoptim {
namespace matching {
namespace {

using Tensors = std::vector<at::Tensor>;

std::string name_at(const NamedTensors& all, size_t index) {
  return all.names.empty() ? "" : all.names[index];
}

// Nothing unless `longer` is `shorter` after some whole words, such as "" or "module.".
std::optional<std::string> prefix_before(std::string_view longer, std::string_view shorter) {
  if (shorter.empty() || !longer.ends_with(shorter)) return std::nullopt;
  longer.remove_suffix(shorter.size());
  return longer.empty() || longer.ends_with('.') ? std::optional(std::string(longer)) : std::nullopt;
}

std::optional<Tensors> by_name(const std::vector<std::string>& names, const NamedTensors& given) {
  if (names.empty()) return std::nullopt;
  std::unordered_map<std::string, at::Tensor> all;
  for (size_t i = 0; i < given.names.size(); ++i) all.emplace(given.names[i], given.tensors[i]);
  std::vector<Tensors> matches;
  const auto try_renamed = [&](const std::string& dropped, const std::string& added) {
    Tensors found;
    for (const std::string& name : names) {
      const auto entry =
          name.starts_with(dropped) ? all.find(added + name.substr(dropped.size())) : all.end();
      if (entry == all.end()) return;
      found.push_back(entry->second);
    }
    matches.push_back(std::move(found));
  };
  try_renamed("", "");
  if (!matches.empty()) return matches[0];
  for (const std::string& name : given.names) {
    if (const auto added = prefix_before(name, names[0])) try_renamed("", *added);
    if (const auto dropped = prefix_before(names[0], name)) try_renamed(*dropped, "");
  }
  return matches.size() == 1 ? std::optional(matches[0]) : std::nullopt;
}

// The length of the whole words that all of them start with.
size_t common_prefix(const std::vector<std::string>& names) {
  std::string_view prefix = names.empty() ? std::string_view() : std::string_view(names[0]);
  for (const std::string& name : names)
    prefix = prefix.substr(0, std::ranges::mismatch(prefix, name).in1 - prefix.begin());
  const size_t dot = prefix.rfind('.');
  return dot == prefix.npos ? 0 : dot + 1;
}

// Refuses to give one of `saved` to its place in `pool` when the model has its name somewhere else.
void check_order(const NamedTensors& saved, const NamedTensors& pool, const NamedTensors& given,
                 const std::string& what) {
  const size_t ours = common_prefix(saved.names), theirs = common_prefix(given.names);
  for (size_t i = 0; i < saved.names.size() && !given.names.empty(); ++i) {
    const auto is_alike = [&](std::string_view other) {
      const std::string_view name = std::string_view(saved.names[i]).substr(ours);
      return prefix_before(name, other.substr(theirs)) || prefix_before(other.substr(theirs), name);
    };
    if (is_alike(pool.names[i])) continue;
    if (const auto other = std::ranges::find_if(given.names, is_alike); other != given.names.end()) {
      throw Error(c10::str("the model's ", what, "s do not match the artifact's by name, and by order '",
                           saved.names[i], "' would go to '", pool.names[i], "', although the model has '",
                           *other,
                           "'; give both the same names, or pass the tensors in the artifact's order"));
    }
  }
}

Tensors by_order(const NamedTensors& saved, const NamedTensors& given, const std::string& what) {
  NamedTensors pool = distinct(given);
  const size_t count = pool.tensors.size();
  if (count != saved.tensors.size()) {
    Tensors frozen = pool.tensors;
    std::erase_if(frozen, [](const at::Tensor& tensor) { return tensor.requires_grad(); });
    pool = distinct(pool, frozen);
  }
  if (pool.tensors.size() != saved.tensors.size()) {
    const auto missing = std::ranges::find_if(saved.names, [&](const std::string& name) {
      return !name.empty() && !given.names.empty() && std::ranges::count(given.names, name) == 0;
    });
    throw Error(c10::str("the model has ", count, " ", what, "s, but the artifact has ", saved.tensors.size(),
                         missing == saved.names.end() ? "" : "; the model has no '" + *missing + "'"));
  }
  check_order(saved, pool, given, what);
  return pool.tensors;
}

}  // namespace
}  // namespace matching

NamedTensors distinct(const NamedTensors& all, const std::vector<at::Tensor>& left_out) {
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const at::Tensor& tensor : left_out) seen.insert(tensor.unsafeGetTensorImpl());
  NamedTensors kept;
  for (size_t i = 0; i < all.tensors.size(); ++i) {
    if (!seen.insert(all.tensors[i].unsafeGetTensorImpl()).second) continue;
    kept.tensors.push_back(all.tensors[i]);
    if (!all.names.empty()) kept.names.push_back(all.names[i]);
  }
  return kept;
}

std::vector<at::Tensor> counterparts(const NamedTensors& saved, const NamedTensors& given,
                                     const std::string& what) {
  const auto named = matching::by_name(saved.names, given);
  const std::vector<at::Tensor> found = named ? *named : matching::by_order(saved, given, what);
  for (size_t i = 0; i < found.size(); ++i) {
    const at::Tensor &own = saved.tensors[i], &other = found[i];
    if (own.sizes() == other.sizes() && own.scalar_type() == other.scalar_type()) continue;
    const std::string name = matching::name_at(saved, i);
    throw Error(c10::str("the artifact's ", what, " ", i, name.empty() ? "" : " (" + name + ")",
                         " has shape ", own.sizes(), " and dtype ", own.scalar_type(),
                         ", but the model's has shape ", other.sizes(), " and dtype ", other.scalar_type()));
  }
  return found;
}

}  // namespace scriptoptim
