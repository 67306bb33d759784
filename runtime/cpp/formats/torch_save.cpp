#include "formats/torch_save.h"

#include <algorithm>
#include <set>

#include "common/output.h"
#include "formats/pickle.h"

namespace scriptoptim {
namespace {

const Pickled& item(const Pickled& value, size_t index) {
  if (index >= value.items.size()) throw std::runtime_error("a tensor's record is damaged");
  return *value.items[index];
}

std::vector<int64_t> integers(const Pickled& sequence) {
  kDimensions.check(sequence.items.size());
  std::vector<int64_t> values;
  for (const Pickled* value : sequence.items) values.push_back(value->integer);
  return values;
}

std::string type_of(const Pickled& value) {
  switch (value.kind) {
    case Kind::None:
      return "None";
    case Kind::Integer:
      return "int";
    case Kind::Text:
      return "str";
    case Kind::Sequence:
      return "list or tuple";
    case Kind::Dict:
      return "dict";
    default:
      if (value.text.starts_with("torch._utils._rebuild_")) return value.text.substr(22);
      return value.text.starts_with("numpy.") ? "NumPy value" : value.text;
  }
}

// The call that makes the plain tensor inside a Parameter or a subclass, or null. The name of the
// function is returned apart, because a subclass gives it as an argument.
std::pair<std::string_view, const Pickled*> tensor_call(const Pickled& value) {
  std::pair<std::string_view, const Pickled*> call = {value.text, &value};
  if (value.kind != Kind::Call) return {};
  if (value.text.starts_with("torch._utils._rebuild_parameter"))
    call = {item(value, 0).text, &item(value, 0)};
  if (value.text == "torch._tensor._rebuild_from_type_v2") call = {item(value, 0).text, &item(value, 2)};
  if (call.first == "torch._utils._rebuild_tensor_v2" || call.first == "torch._utils._rebuild_tensor_v3")
    return call;
  return {};
}

// `name` is a dtype, as in torch.uint16, or a storage class, as in torch.FloatStorage.
c10::ScalarType dtype_named(const std::string& name) {
  for (int index = 0; index < static_cast<int>(c10::ScalarType::Undefined); ++index) {
    const auto dtype = static_cast<c10::ScalarType>(index);
    std::string lower = c10::toString(dtype);
    if (name == "torch." + lower + "Storage") return dtype;
    std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
    if (name == "torch." + lower) return dtype;
  }
  return c10::ScalarType::Undefined;
}

bool is_array(const Pickled& value) {
  return value.kind == Kind::Sequence || value.text.starts_with("torch._") ||
         value.text.starts_with("pandas.") || value.text.starts_with("scipy.") ||
         (value.text.starts_with("numpy.") && !value.text.ends_with(".scalar"));
}

Entry entry_of(const Pickled& value) {
  const auto [function, call] = tensor_call(value);
  if (!call)
    return {.instead = "a value of type " + type_of(value) + kHowToSave, .is_array = is_array(value)};
  // The arguments: storage, offset, sizes, strides, requires_grad, hooks, dtype (v3 only), flags (if any).
  const bool names_dtype = function.ends_with("v3");
  const Pickled& id = item(*call, 0);
  const std::string& dtype = names_dtype ? item(*call, 6).text : item(id, 1).text;
  Entry entry{.dtype = dtype_named(dtype),
              .sizes = integers(item(*call, 2)),
              .strides = integers(item(*call, 3)),
              .offset = item(*call, 1).integer,
              .storage_key = item(id, 2).text.substr(0, kLongestName)};
  if (entry.dtype == c10::ScalarType::Undefined || c10::isQIntType(entry.dtype))
    return {.instead = "a tensor of " + in_quotes(dtype) + ", which is not supported", .is_array = true};
  if (const size_t flags = names_dtype ? 7 : 6; flags < call->items.size()) {
    const std::vector<const Pickled*>& set = item(*call, flags).items;
    if (set.size() > 4) throw std::runtime_error("a tensor's record is damaged");
    for (const Pickled* flag : set) {
      entry.conjugated |= flag->text == "conj";
      entry.negated |= flag->text == "neg";
    }
  }
  return entry;
}

bool is_named_tuple(const Pickled& value) {
  return value.kind == Kind::Call && !value.items.empty() && tensor_call(item(value, 0)).second;
}

// None, unless a key is a string.
std::vector<std::string> names_of(const Pickled& dict) {
  std::vector<std::string> names;
  std::set<std::string_view> seen;
  for (size_t i = 0; i < dict.items.size(); i += 2) {
    const Pickled& key = item(dict, i);
    if (key.kind == Kind::Text && !seen.insert(key.text).second)
      throw std::runtime_error("it has the key " + in_quotes(key.text) + " twice");
    names.push_back(key.kind == Kind::Text ? key.text : "");
  }
  return seen.empty() ? std::vector<std::string>() : names;
}

}  // namespace

Listing list_torch_save(std::string_view pickle) {
  const Pickle parsed(pickle);
  const Pickled& root = parsed.root();
  if (tensor_call(root).second) return {{entry_of(root)}, {}};
  const bool is_dict = root.kind == Kind::Dict;
  if (!is_dict && root.kind != Kind::Sequence && !is_named_tuple(root))
    throw std::runtime_error("it holds a value of type " + type_of(root) + kHowToSave);
  kEntries.check(root.items.size() / (1 + is_dict));
  Listing listing{{}, is_dict ? names_of(root) : std::vector<std::string>()};
  for (size_t i = 0; i < root.items.size(); i += 1 + is_dict)
    listing.entries.push_back(entry_of(item(root, i + is_dict)));
  return listing;
}

}  // namespace scriptoptim
