#include "job/traced_mode.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>

#include "common/input_error.h"

namespace scriptoptim {
namespace {

// A script reaches these operators through torch.nn.functional, where a constant is the author's choice, as
// in dropout that is always on. A trace has them in the module's own method.
bool is_in_a_method(const torch::jit::Node& node) {
  const auto calls = node.callstack();
  return !calls || std::get<2>((*calls)->vec().back()).has_value();
}

// What an operator's argument is in evaluation mode, if that differs from the constant `value`.
std::optional<c10::IValue> in_evaluation(const std::string& argument, const c10::IValue& value) {
  const bool is_mode = argument == "train" || argument == "training" || argument == "use_input_stats";
  if (is_mode && value.isBool() && value.toBool()) return false;
  if (argument == "dropout_p" && value.isDouble() && value.toDouble() != 0) return 0.0;
  return std::nullopt;
}

bool set_for_evaluation(torch::jit::Node& node) {
  const c10::FunctionSchema* schema = node.kind().is_aten() ? node.maybeSchema() : nullptr;
  if (!schema || !is_in_a_method(node)) return false;
  // A norm with no running statistics uses the batch's in either mode.
  const auto statistics = schema->argumentIndexWithName("running_mean");
  if (statistics && node.input(*statistics)->mustBeNone()) return false;
  bool changed = false;
  for (size_t i = 0; i < std::min(schema->arguments().size(), node.inputs().size()); ++i) {
    const c10::IValue constant = torch::jit::toIValue(node.input(i)).value_or(c10::IValue());
    if (const auto value = in_evaluation(schema->arguments()[i].name(), constant)) {
      const torch::jit::WithInsertPoint before(&node);
      node.replaceInput(i, node.owningGraph()->insertConstant(*value));
      changed = true;
    }
  }
  return changed;
}

bool set_for_evaluation(torch::jit::Block& block) {
  bool changed = false;
  for (torch::jit::Node* node : block.nodes()) {
    changed |= set_for_evaluation(*node);
    for (torch::jit::Block* inner : node->blocks()) changed |= set_for_evaluation(*inner);
  }
  return changed;
}

}  // namespace

std::unique_ptr<torch::jit::Function> traced_for_evaluation(const torch::jit::Module& job) {
  // Formats 1 and 2 do not say.
  if (!job.attr("is_stuck_in_training", true).toBool()) return nullptr;
  const torch::jit::Method forward = job.attr("model").toModule().get_method("forward");
  const auto graph = forward.graph()->copy();
  torch::jit::Inline(*graph);
  if (!set_for_evaluation(*graph->block())) return nullptr;
  auto function = std::make_unique<torch::jit::GraphFunction>("forward", graph, nullptr);
  function->setSchema(forward.function().getSchema());
  return function;
}

void check_can_evaluate(const torch::jit::Module& job) {
  const std::string draw = job.attr("frozen_draw", "").toStringRef();
  if (draw.empty()) return;
  throw InputError(
      "the model is a trace that draws random numbers (" + draw +
      "), and cannot tell whether it should in evaluation: save the eager model, with example=batch");
}

}  // namespace scriptoptim
