#include "job/open.h"

#include <ATen/record_function.h>

#include "data/widths.h"
#include "job/inference.h"
#include "job/traced_mode.h"

namespace scriptoptim {
namespace {

void fit(const Optimizer& job, Dataset& data, int64_t rows,
         const std::function<at::Tensor(const Batch&)>& loss) {
  // A model that computes its own loss mostly takes the target last too.
  choose_widths(job, data, has_criterion(job) || data.dtypes().size() > 1,
                [&] { return loss(data.batch(row_range(0, std::min(rows, data.rows())))); });
}

}  // namespace

void prepare_torch() {
  // The profiling executor rewrites a graph after its first calls, gradients included. A resumed run would
  // get there at another step, and round differently. The simple one inlines once, and is no slower here.
  torch::jit::getProfilingMode() = false;
  // No profiler listens, and autograd would otherwise look for one at every node.
  at::enableRecordFunction(false);
}

Optimizer as_job(Optimizer artifact, const std::string& path) {
  if (artifact.is_job()) return artifact;
  throw InputError(path +
                   " holds an optimizer but no model; save a job with scriptoptim.save(opt, path, "
                   "model=model, loss=loss)");
}

void fit_for_training(Optimizer& job, Dataset& data, int64_t rows) {
  fit(job, data, rows, [&](const Batch& batch) {
    const DryRun dry_run(job.module(), DryRun::Mode::Training);
    const at::Tensor loss = loss_of(job, batch);
    // Some losses take two dtypes, and only their gradients refuse.
    job.call("_gradients_of", {loss});
    return loss;
  });
}

void fit_for_evaluation(Optimizer& job, Dataset& data, int64_t rows) {
  check_can_evaluate(job.module());
  fit(job, data, rows, [&](const Batch& batch) { return Inference(job).loss(batch); });
}

}  // namespace scriptoptim
