#include "embed/fingerprint.h"

#include <c10/util/hash.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <bit>
#include <unordered_map>

namespace scriptoptim {
namespace {

using torch::jit::Value;

std::string constant(const c10::IValue& held);

template <typename Items>
std::string sequence(const Items& items) {
  std::string text;
  for (const c10::IValue& item : items) text += (text.empty() ? "" : ",") + constant(item);
  return "(" + text + ")";
}

// As `tolist()` gives them.
std::string elements(const at::Tensor& tensor) {
  if (tensor.dim() == 0) return constant(tensor.item());
  std::string text;
  for (const at::Tensor& row : tensor.unbind(0)) text += (text.empty() ? "" : ",") + elements(row);
  return "(" + text + ")";
}

std::string constant(const c10::IValue& held) {
  if (held.isTensor() && held.toTensor().defined()) return "t" + elements(held.toTensor());
  if (held.isList()) return sequence(held.toListRef());
  if (held.isTuple()) return sequence(held.toTupleRef().elements());
  if (held.isDouble()) return "f" + std::to_string(std::bit_cast<std::int64_t>(held.toDouble()));
  if (held.isInt()) return "i" + std::to_string(held.toInt());
  if (held.isBool()) return held.toBool() ? "i1" : "i0";
  if (held.isString()) return "s" + std::to_string(held.toStringRef().size()) + ":" + held.toStringRef();
  return "other";
}

class GraphText {
 public:
  void add(torch::jit::Block* block) {
    name(block->inputs());
    for (torch::jit::Node* node : block->nodes()) {
      if (node->kind() == c10::prim::Constant) continue;
      word(node->kind().toQualString());
      if (node->kind() == c10::prim::GetAttr) word(node->s(c10::attr::name));
      use(node->inputs());
      for (torch::jit::Block* inner : node->blocks()) add(inner);
      name(node->outputs());
    }
    word("return");
    use(block->outputs());
  }

  const std::string& text() const { return text_; }

 private:
  void word(const std::string& next) { text_ += (text_.empty() ? "" : " ") + next; }

  void name(c10::ArrayRef<Value*> values) {
    for (const Value* value : values) numbers_.emplace(value, numbers_.size());
  }

  void use(c10::ArrayRef<Value*> values) {
    for (const Value* value : values) {
      const bool fixed = value->node()->kind() == c10::prim::Constant;
      word(fixed ? constant(torch::jit::toIValue(value).value_or(c10::IValue()))
                 : "%" + std::to_string(numbers_.at(value)));
    }
  }

  std::unordered_map<const Value*, std::size_t> numbers_;
  std::string text_;
};

}  // namespace

std::string fingerprint(const torch::jit::Module& engine) {
  // Inlining simplifies each callee first, unless the host has turned optimisation off.
  const torch::jit::GraphOptimizerEnabledGuard as_by_default(true);
  const auto graph = engine.get_method("_update").graph()->copy();
  torch::jit::Inline(*graph);
  GraphText text;
  text.add(graph->block());
  return c10::sha1(text.text()).str();
}

}  // namespace scriptoptim
