#include "job/label_watch.h"

#include <ATen/core/Reduction.h>

#include <algorithm>
#include <numeric>
#include <string_view>

namespace scriptoptim {
namespace {

// Every form of cross_entropy and nll_loss over labels comes to one of these, which is
// (input, target, weight, reduction, ignore_index) -> (loss, total_weight).
bool is_label_loss(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  return name == "aten::nll_loss_forward" || name == "aten::nll_loss2d_forward";
}

template <typename Value>
std::optional<Value> common_value(const std::vector<Value>& values) {
  if (values.empty() || std::ranges::count(values, values.front()) != std::ssize(values)) return std::nullopt;
  return values.front();
}

}  // namespace

LabelWatch::LabelWatch()
    : handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(on_call, on_return)
                                             .needsInputs(true)
                                             .needsOutputs(true)
                                             .scopes({at::RecordScope::FUNCTION}))) {
  current_ = this;
}

LabelWatch::~LabelWatch() {
  at::removeCallback(handle_);
  current_ = nullptr;
}

std::optional<double> LabelWatch::divisor() const { return common_value(divisors_); }

std::optional<double> LabelWatch::mean_divisor() const {
  if (divisors_.empty()) return std::nullopt;
  return std::accumulate(divisors_.begin(), divisors_.end(), 0.0) / static_cast<double>(divisors_.size());
}

std::optional<int64_t> LabelWatch::ignored_label() const { return common_value(ignored_labels_); }

// The callbacks follow a script's fork to other threads, which have no watch.
std::unique_ptr<at::ObserverContext> LabelWatch::on_call(const at::RecordFunction& call) {
  if (current_ && is_label_loss(call)) {
    current_->in_a_mean_ = call.inputs()[3].toInt() == at::Reduction::Mean;
    current_->ignored_labels_.push_back(call.inputs()[4].toInt());
  }
  return nullptr;
}

void LabelWatch::on_return(const at::RecordFunction& call, at::ObserverContext*) {
  // A call that has thrown has no outputs.
  if (current_ && is_label_loss(call) && current_->in_a_mean_ && !call.outputs().empty())
    current_->divisors_.push_back(call.outputs()[1].toTensor().item<double>());
}

}  // namespace scriptoptim
