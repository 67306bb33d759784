#include "job/outputs.h"

#include <algorithm>

namespace scriptoptim {
namespace {

// The tensors in `value`, whose own `name` is empty if it is the whole output.
void collect(const c10::IValue& value, const std::string& name, Outputs& outputs) {
  const std::string stem = name.empty() ? "output" : name;
  if (value.isTensor()) {
    outputs.emplace_back(stem, value.toTensor());
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      const std::string key = entry.key().isString() ? entry.key().toStringRef() : c10::str(entry.key());
      collect(entry.value(), name.empty() ? key : name + "." + key, outputs);
    }
  } else if (const auto fields =
                 value.isTuple() && name.empty() ? value.toTupleRef().type()->schema() : nullptr;
             fields && fields->argumentIndexWithName("loss")) {
    for (size_t i = 0; i < fields->arguments().size(); ++i)
      collect(value.toTupleRef().elements()[i], fields->arguments()[i].name(), outputs);
  } else if (value.isTuple() || value.isList()) {
    const auto items = value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    for (size_t i = 0; i < items.size(); ++i) collect(items[i], c10::str(stem, ".", i), outputs);
  }
}

}  // namespace

Outputs named_outputs(const c10::IValue& output) {
  Outputs found;
  collect(output, "", found);
  return found;
}

at::Tensor output_named(const Outputs& outputs, const std::string& name) {
  const auto found = std::ranges::find(outputs, name, &Outputs::value_type::first);
  return found == outputs.end() ? at::Tensor() : found->second;
}

}  // namespace scriptoptim
