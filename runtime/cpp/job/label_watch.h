#pragma once

#include <ATen/record_function.h>

#include <optional>
#include <vector>

namespace scriptoptim {

// A cross-entropy is a mean over the labels that count, by their classes' weights, and not over rows. While
// one of these lives, it notes what such losses on this thread divide by, wherever in a model or a loss they
// are.
class LabelWatch {
 public:
  LabelWatch();
  LabelWatch(const LabelWatch&) = delete;
  LabelWatch& operator=(const LabelWatch&) = delete;
  ~LabelWatch();

  // Nothing if there was no such mean, or there were several that differ.
  std::optional<double> divisor() const;
  // The same, but the mean of those that differ, so that batches are weighed in one unit.
  std::optional<double> mean_divisor() const;
  // The losses' ignore_index, if they have one in common.
  std::optional<int64_t> ignored_label() const;

 private:
  static std::unique_ptr<at::ObserverContext> on_call(const at::RecordFunction& call);
  static void on_return(const at::RecordFunction& call, at::ObserverContext*);

  static inline thread_local LabelWatch* current_ = nullptr;
  const at::RecordFunctionGuard recording_;
  const at::CallbackHandle handle_;
  bool in_a_mean_ = false;
  std::vector<double> divisors_;
  std::vector<int64_t> ignored_labels_;
};

}  // namespace scriptoptim
