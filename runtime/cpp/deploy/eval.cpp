#include "common/artifact.h"
#include "common/output.h"
#include "data/paths.h"
#include "deploy/commands.h"
#include "job/evaluate.h"
#include "job/open.h"

namespace scriptoptim {

int run_eval(const std::vector<std::string>& args) {
  const Flags flags(args, "JOB", {"--data", "--columns", "--batch-size"});
  flags.required("--data");
  const int64_t batch_size = batch_size_of(flags);
  check_subfolders(flags);
  prepare_torch();
  Optimizer job = as_job(load_artifact(flags.file(), flags, /*quiet=*/true), flags.file());
  Columns columns(job, flags.text("--columns"));
  Dataset data(flags.texts("--data"), columns, /*held_out=*/false, device_of(flags));
  fit_for_evaluation(job, data, batch_size);
  Evaluator evaluator(job);
  for_each_batch(flags.file(), data, batch_size,
                 [&](std::span<const int64_t> rows) { evaluator.add(data, rows); });
  JsonLine line;
  add_evaluation(line, evaluator.result()).add("rows", data.rows()).print();
  return 0;
}

}  // namespace scriptoptim
