#include "runner/train.h"

#include <ATen/record_function.h>

#include <filesystem>

#include "runner/artifact.h"
#include "runner/evaluate.h"
#include "runner/output.h"
#include "runner/parallel_team.h"
#include "runner/rehearse.h"
#include "runner/run.h"

namespace scriptoptim {
namespace {

constexpr int64_t kMost = std::numeric_limits<int32_t>::max();

void check_out(const Flags& flags, const std::string& out) {
  for (const std::string flag : {"--data", "--eval"}) {
    if (std::error_code missing;
        flags.has(flag) && std::filesystem::equivalent(out, *flags.text(flag), missing)) {
      throw InputError("--out " + out + " would overwrite the file given as " + flag);
    }
  }
  check_writable(out);
}

Optimizer load_job(Team& team, const Flags& flags) {
  Optimizer job = team.load(flags);
  if (!job.is_job()) {
    throw InputError(
        flags.file() +
        " holds an optimizer but no model; save a job with scriptoptim.save(opt, path, model=model, "
        "loss=loss)");
  }
  // A model that is training keeps the modes of its parts, such as a frozen batch norm.
  if (!job.module().attr("model").toModule().is_training()) job.module().train();
  return job;
}

// `fresh`, or where the run that wrote the job was interrupted.
Place starting_place(const Optimizer& job, const std::string& path, const Place& fresh, int64_t epochs) {
  const Place place = stored_place(job.module(), path, fresh).value_or(fresh);
  if (place.batches_done > epochs * place.batches_per_epoch()) {
    const int64_t epoch = (place.batches_done - 1) / place.batches_per_epoch() + 1;
    throw InputError(c10::str(path, " is a checkpoint from epoch ", epoch, ", but --epochs is ", epochs));
  }
  return place;
}

int train_with(Team& team, const Flags& flags, const std::string& data_path, const Plan& plan, Place place) {
  if (team.rank() == 0) check_out(flags, plan.out);
  Optimizer job = load_job(team, flags);
  const Dataset data(data_path, plan.device);
  std::optional<Dataset> held_out;
  if (team.rank() == 0 && flags.has("--eval")) held_out.emplace(flags.required("--eval"), plan.device);

  place.rows = data.rows();
  place.checksum = static_cast<int64_t>(data.file().checksum);
  place.origin = job.steps();
  // Kernels round differently, so with two the replicas would drift apart.
  team.agree(job, {{"the rows of --data", c10::str(place.rows)},
                   {"the checksum of --data", c10::str(place.checksum)},
                   {"--epochs", c10::str(plan.epochs)},
                   {"--batch-size", c10::str(place.batch_size)},
                   {"--seed", c10::str(place.seed)},
                   {"--no-shuffle", place.shuffle ? "absent" : "given"},
                   {"the kernel", job.kernel()}});
  place = starting_place(job, flags.file(), place, plan.epochs);
  if (place.batches_done == 0) {
    rehearse(team, job, flags.file(), data, place.batch_size, DryRun::Mode::Training);
  } else if (team.rank() == 0) {
    note(c10::str("resuming ", flags.file(), " after step ", job.steps()));
  }
  if (held_out) rehearse(Team(), job, flags.file(), *held_out, place.batch_size, DryRun::Mode::Evaluation);
  if (team.rank() == 0 && watched_by(job) == Watched::Accuracy &&
      !(held_out && classifies(job, *held_out, place.batch_size))) {
    throw InputError(flags.file() +
                     " has a schedule with mode=\"max\", which needs --eval and a classifier's accuracy");
  }

  catch_stop_signals();
  return Run(team, job, data, held_out, plan, place).finish();
}

}  // namespace

int train(const std::vector<std::string>& args) {
  const Flags flags(args, "JOB",
                    {"--data", "--out", "--epochs", "--batch-size", "--seed", "--eval", "--checkpoint-every"},
                    {"--no-shuffle"});
  const std::string data_path = flags.required("--data");
  const Plan plan{flags.required("--out"), flags.integer("--epochs", 1, 1, kMost),
                  flags.integer("--checkpoint-every", 0, 1), device_of(flags)};
  const Place place{.batch_size = flags.integer("--batch-size", 32, 1, kMost),
                    .seed = flags.integer("--seed", 0, 0),
                    .shuffle = !flags.has("--no-shuffle")};

  // The profiling executor rewrites a graph after its first calls, gradients included. A resumed run would
  // get there at another step, and round differently. The simple one inlines once, and is no slower here.
  torch::jit::getProfilingMode() = false;
  // No profiler listens, and autograd would otherwise look for one at every node.
  at::enableRecordFunction(false);
  const std::unique_ptr<Team> team = join_team();
  return team->run([&] { return train_with(*team, flags, data_path, plan, place); });
}

}  // namespace scriptoptim
