#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <vector>

namespace scriptoptim {

// One call of cross_entropy or nll_loss over labels.
struct LabelLoss {
  // The classes are in dimension 1, whatever the model's output was like.
  at::Tensor scores;
  at::Tensor labels;
  at::Tensor class_weights;  // Or undefined.
  bool is_mean;
  int64_t ignored_label;

  at::Tensor counted() const { return labels.ne(ignored_label); }
  double count() const { return counted().sum().item<double>(); }
  // What its mean divides by: the labels that count, by their classes' weights.
  double weighted_count() const;
};

// While one of these lives, it notes such losses on this thread, wherever in a model or a loss they are.
class LabelWatch {
 public:
  LabelWatch();
  LabelWatch(const LabelWatch&) = delete;
  LabelWatch& operator=(const LabelWatch&) = delete;
  ~LabelWatch();

  const std::vector<LabelLoss>& losses() const { return losses_; }

 private:
  static std::unique_ptr<at::ObserverContext> on_call(const at::RecordFunction& call);

  static inline thread_local LabelWatch* current_ = nullptr;
  const at::RecordFunctionGuard recording_;
  const at::CallbackHandle handle_;
  std::vector<LabelLoss> losses_;
};

}  // namespace scriptoptim
