#include "job/rows_apart.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>

namespace scriptoptim {
namespace {

void keep_rows_apart(torch::jit::Node& node) {
  const c10::FunctionSchema* schema = node.kind().is_aten() ? node.maybeSchema() : nullptr;
  if (!schema) return;
  torch::jit::Graph& graph = *node.owningGraph();
  const torch::jit::WithInsertPoint before(&node);
  if (node.kind() == c10::aten::batch_norm) {
    const auto given = [&](const char* name) { return node.namedInput(name); };
    node.output()->replaceAllUsesWith(graph.insert(
        c10::aten::group_norm, {given("input"), 1, given("weight"), given("bias"), given("eps")}));
    return node.destroy();
  }
  for (size_t i = 0; i < std::min(schema->arguments().size(), node.inputs().size()); ++i) {
    const std::string& name = schema->arguments()[i].name();
    if (name == "dropout" || name == "dropout_p" || (name == "p" && schema->argumentIndexWithName("train")))
      node.replaceInput(i, graph.insertConstant(0.0));
  }
}

void keep_rows_apart(torch::jit::Block& block) {
  for (auto next = block.nodes().begin(); next != block.nodes().end();) {
    torch::jit::Node* node = *next++;  // It may be destroyed.
    for (torch::jit::Block* inner : node->blocks()) keep_rows_apart(*inner);
    keep_rows_apart(*node);
  }
}

}  // namespace

std::unique_ptr<torch::jit::Function> with_rows_apart(const torch::jit::Method& forward) {
  const auto graph = forward.graph()->copy();
  torch::jit::Inline(*graph);
  keep_rows_apart(*graph->block());
  auto function = std::make_unique<torch::jit::GraphFunction>("forward", graph, nullptr);
  function->setSchema(forward.function().getSchema());
  return function;
}

}  // namespace scriptoptim
