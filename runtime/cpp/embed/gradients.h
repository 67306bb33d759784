// How gradients reach an artifact's methods.
#pragma once

#include <vector>

#include "embed/engine.h"
#include "embed/message.h"
#include "embed/optimizer.h"

namespace scriptoptim {

// An undefined tensor becomes None.
inline c10::IValue optional_tensors(const std::vector<at::Tensor>& grads) {
  c10::impl::GenericList list(c10::OptionalType::ofTensor());
  list.reserve(grads.size());
  for (const at::Tensor& grad : grads) list.push_back(grad.defined() ? c10::IValue(grad) : c10::IValue());
  return list;
}

// One step, for which `evaluate` gives a loss and its gradients as often as the rule asks. Returns the first.
template <typename Evaluate>
double step_by_evaluations(Optimizer& optimizer, const Evaluate& evaluate) {
  const auto [first, grads] = evaluate();
  const Engine engine(optimizer.module());
  if (!engine.searches()) {
    optimizer.step(grads);
    return first;
  }
  const torch::jit::Method search = engine.module().get_method("_search");
  const auto again = [&](double loss, const std::vector<at::Tensor>& given, bool is_first) {
    return with_plain_errors([&] { return search({loss, optional_tensors(given), is_first}).toBool(); });
  };
  for (bool more = again(first, grads, true); more;) {
    const auto [loss, later] = evaluate();
    more = again(loss, later, false);
  }
  return first;
}

}  // namespace scriptoptim
