#include "job/label_watch.h"

#include <ATen/core/Reduction.h>

#include <string_view>

namespace scriptoptim {

double LabelLoss::weighted_count() const {
  if (!class_weights.defined()) return count();
  return class_weights.detach()
      .take(labels.masked_select(counted()).to(at::kLong))
      .sum(at::kDouble)
      .item<double>();
}

LabelWatch::LabelWatch()
    : handle_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(on_call).needsInputs(true).scopes({at::RecordScope::FUNCTION}))) {
  current_ = this;
}

LabelWatch::~LabelWatch() {
  at::removeCallback(handle_);
  current_ = nullptr;
}

// Every form of those losses comes to one of two operators, of (input, target, weight, reduction,
// ignore_index). The callback follows a script's fork to other threads, which have no watch.
std::unique_ptr<at::ObserverContext> LabelWatch::on_call(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  if (!current_ || (name != "aten::nll_loss_forward" && name != "aten::nll_loss2d_forward")) return nullptr;
  const auto inputs = call.inputs();
  current_->losses_.push_back({inputs[0].toTensor(), inputs[1].toTensor(),
                               inputs[2].isTensor() ? inputs[2].toTensor() : at::Tensor(),
                               inputs[3].toInt() == at::Reduction::Mean, inputs[4].toInt()});
  return nullptr;
}

}  // namespace scriptoptim
