#include "data/widths.h"

#include <algorithm>

namespace scriptoptim {
namespace {

template <typename Value>
void add_once(std::vector<Value>& values, const Value& value) {
  if (std::ranges::find(values, value) == values.end()) values.push_back(value);
}

bool is_inexact(at::ScalarType dtype) { return c10::isFloatingType(dtype) || c10::isComplexType(dtype); }

// Those of the model's parameters, and then torch's default.
Dtypes precisions_of(const Optimizer& job) {
  Dtypes found;
  for (const at::Tensor& param : job.module().attr("model").toModule().parameters()) {
    if (is_inexact(param.scalar_type()) && param.element_size() > 1)
      add_once(found, c10::toRealValueType(param.scalar_type()));
  }
  add_once(found, at::kFloat);
  return found;
}

at::ScalarType in_precision(at::ScalarType dtype, at::ScalarType precision) {
  if (c10::isComplexType(dtype)) return precision == at::kDouble ? at::kComplexDouble : at::kComplexFloat;
  return c10::isFloatingType(dtype) ? precision : dtype;
}

at::ScalarType as_index(at::ScalarType dtype) {
  return c10::isIntegralType(dtype, false) ? at::kLong : dtype;
}

Dtypes target_choices(at::ScalarType stored, const Dtypes& precisions) {
  Dtypes choices;
  // A model of halves may well compute its loss in float32.
  if (stored == at::kFloat && precisions.front() != at::kDouble) choices.push_back(stored);
  if (stored == at::kDouble && precisions.front() != at::kDouble) choices.push_back(at::kFloat);
  for (const at::ScalarType precision : precisions)
    add_once(choices, as_index(in_precision(stored, precision)));
  add_once(choices, stored);
  return choices;
}

// The likeliest first.
std::vector<Dtypes> input_choices(const Dtypes& stored, const Dtypes& precisions) {
  // Bytes are mostly pixels or masks, and seldom indices.
  enum class Integers { ButBytes, All, None };
  std::vector<Dtypes> choices;
  for (const Integers widened : {Integers::ButBytes, Integers::All, Integers::None}) {
    for (size_t i = 0; i <= precisions.size(); ++i) {
      Dtypes choice = stored;
      for (at::ScalarType& dtype : choice) {
        if (i < precisions.size()) dtype = in_precision(dtype, precisions[i]);
        if (widened == Integers::All || (widened == Integers::ButBytes && dtype != at::kByte))
          dtype = as_index(dtype);
      }
      add_once(choices, choice);
    }
  }
  return choices;
}

std::vector<Dtypes> choices_for(const Dtypes& stored, bool has_target, const Dtypes& precisions) {
  const std::vector<Dtypes> inputs = input_choices({stored.begin(), stored.end() - has_target}, precisions);
  if (!has_target) return inputs;
  std::vector<Dtypes> choices;
  for (const Dtypes& choice : inputs) {
    for (const at::ScalarType target : target_choices(stored.back(), precisions))
      choices.emplace_back(choice).push_back(target);
  }
  return choices;
}

}  // namespace

void choose_widths(const Optimizer& job, Dataset& data, bool has_target,
                   const std::function<at::Tensor()>& trial) {
  const Dtypes stored = data.dtypes();
  const std::vector<Dtypes> choices = choices_for(stored, has_target, precisions_of(job));
  if (choices.size() == 1) return;
  // Whether the result is in float64, or nothing if the job fails.
  const auto outcome = [&](const Dtypes& choice) -> std::optional<bool> {
    data.give_as(choice);
    try {
      return trial().scalar_type() == at::kDouble;
    } catch (const std::exception&) {
      return std::nullopt;
    }
  };
  for (Dtypes choice : choices) {
    const std::optional<bool> result = outcome(choice);
    if (!result) continue;
    // A model that narrows an input itself may first need its digits, as for the difference of two times.
    for (size_t i = 0; i + has_target < stored.size(); ++i) {
      if (!is_inexact(stored[i]) || stored[i] == choice[i] ||
          c10::elementSize(stored[i]) < c10::elementSize(choice[i]))
        continue;
      Dtypes kept = choice;
      kept[i] = stored[i];
      if (outcome(kept) == result) choice = kept;
    }
    return data.give_as(choice);
  }
  data.give_as(choices.front());
}

}  // namespace scriptoptim
