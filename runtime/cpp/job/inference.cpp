#include "job/inference.h"

#include "job/traced_mode.h"

namespace scriptoptim {

Inference::Inference(Optimizer& job)
    : job_(job),
      dry_run_(job.module(), DryRun::Mode::Evaluation),
      traced_(traced_for_evaluation(job.module())) {
  // use_average() there and back would round the weights.
  const std::vector<at::Tensor> params = job.params();
  std::vector<at::Tensor> averages = job.eval_params();
  for (size_t i = 0; i < params.size(); ++i) {
    const at::Tensor average = std::move(averages[i]);
    if (average.is_same(params[i])) continue;
    set_aside_.emplace_back(params[i], params[i].clone());
    params[i].copy_(average);
  }
}

Inference::~Inference() {
  // In reverse, since a parameter may be listed twice.
  for (auto kept = set_aside_.rbegin(); kept != set_aside_.rend(); ++kept) kept->first.copy_(kept->second);
}

c10::IValue Inference::forward(std::span<const at::Tensor> inputs) const {
  return forward_of(job_, inputs, traced_.get());
}

at::Tensor Inference::loss(const Batch& batch) const {
  return loss_from(job_, forward(inputs_of(job_, batch)), batch);
}

}  // namespace scriptoptim
