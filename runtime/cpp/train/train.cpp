#include "train/train.h"

#include <cmath>

#include "common/artifact.h"
#include "common/output.h"
#include "data/paths.h"
#include "job/evaluate.h"
#include "job/open.h"
#include "ranks/parallel_team.h"
#include "train/rehearse.h"
#include "train/run.h"

namespace scriptoptim {
namespace {

constexpr int64_t kMost = std::numeric_limits<int32_t>::max();

void check_outputs(const Flags& flags) {
  for (const std::string flag : {"--keep-best", "--patience"}) {
    if (flags.has(flag) && !flags.has("--eval"))
      throw InputError(flag + " goes by eval_loss, and so needs --eval");
  }
  check_output(flags, "--out");
  if (!flags.has("--keep-best")) return;
  check_apart(flags, "--keep-best", flags.required("--out"), "--out");
  // The same command would then start from other weights.
  check_apart(flags, "--keep-best", flags.file(), "the job");
  check_output(flags, "--keep-best");
}

Optimizer load_job(Team& team, const Flags& flags) {
  Optimizer job = as_job(team.load(flags), flags.file());
  start_training(job);
  return job;
}

void check_agreement(Team& team, const Optimizer& job, const Flags& flags, const Plan& plan,
                     const Position& position) {
  // Kernels round differently, so with two the replicas would drift apart.
  team.agree(job, {{"the rows of --data", c10::str(position.rows)},
                   {"the checksum of --data", c10::str(position.checksum)},
                   {"--epochs", c10::str(plan.epochs)},
                   {"--batch-size", c10::str(position.batch_size)},
                   {"--accumulate", c10::str(position.accumulate)},
                   {"--seed", c10::str(position.seed)},
                   {"--no-shuffle", position.shuffle ? "absent" : "given"},
                   {"--drop-last", position.drop_last ? "given" : "absent"},
                   {"--set", flags.has("--set") ? joined(flags.texts("--set")) : "absent"},
                   {"--patience", c10::str(plan.patience)},
                   {"the kernel", job.kernel()}});
}

// `fresh`, or where the run that wrote the job was interrupted.
Position starting_position(const Optimizer& job, const std::string& path, const Position& fresh,
                           int64_t epochs) {
  const Position position = stored_position(job.module(), path, fresh).value_or(fresh);
  const int64_t epoch = (position.steps_done - 1) / position.steps_per_epoch() + 1;
  if (epoch > epochs)
    throw InputError(c10::str(path, " is a checkpoint from epoch ", epoch, ", but --epochs is ", epochs));
  return position;
}

// The best epoch of an interrupted run still counts, if it can be compared with those to come.
void take_up_best(Position& position, const Dataset& held_out, const std::string& path, const Plan& plan) {
  if (const int64_t checksum = held_out.checksum(); position.eval_checksum != checksum) {
    if (position.best_epoch != 0 && (plan.keeps_best || plan.patience != 0)) {
      throw InputError(
          path +
          " is a checkpoint of a run on other --eval, whose losses --keep-best and --patience cannot "
          "compare with these");
    }
    position.eval_checksum = checksum;
    position.best_loss = position.kept_loss = Position::kNoLoss;
    position.best_epoch = 0;
  }
}

// These two may change, as --epochs may, but not by oversight.
void note_dropped_flags(const Position& position, const Plan& plan) {
  if (position.patience != 0 && plan.patience == 0)
    note(c10::str("the interrupted run had --patience ", position.patience, ", and this one has none"));
  if (position.kept_loss != Position::kNoLoss && !plan.keeps_best)
    note("the interrupted run had --keep-best, and this one has none");
}

void prepare_evaluation(Optimizer& job, std::optional<Dataset>& held_out, const std::string& path,
                        int64_t batch_size) {
  if (held_out) {
    fit_for_evaluation(job, *held_out, batch_size);
    Evaluator evaluator(job);
    rehearse(path, *held_out, batch_size, ShortBatch::Needed,
             [&](std::span<const int64_t> rows) { evaluator.add(*held_out, rows); });
  }
  if (watched_by(job) == Watched::Accuracy && !(held_out && classifies(job, *held_out, batch_size)))
    throw InputError(path +
                     " has a schedule with mode=\"max\", which needs --eval and a classifier's accuracy");
}

// A NaN that marks an unused entry is harmless. One in a batch norm's statistics spoils only the predictions.
void check_first_health(Optimizer& job, const Health& health, const Dataset& data, int64_t rows,
                        const std::string& path) {
  if (health.first_nan().empty()) return;
  const Batch batch = data.batch(row_range(0, rows));
  if (std::isnan(Inference(job).loss(batch).item<double>()))
    throw InputError("cannot train " + path + ": " + health.first_nan() +
                     " holds NaN, and so its loss in evaluation is NaN");
}

// Ranks and --accumulate take a step's rows in parts.
void choose_weighing(Team& team, const Optimizer& job, const Dataset& data, int64_t rows, Plan& plan,
                     Position& position) {
  if (team.size() == 1 &&
      std::min(position.rows_per_step(), position.rows_per_epoch()) <= position.batch_size)
    return;
  if (position.weighing == 0 && team.rank() == 0) {
    position.weighing =
        static_cast<int64_t>(as_input_error([&] { return find_weighing(job, data, rows); },
                                            std::string(team.size() > 1 ? "several ranks" : "--accumulate") +
                                                " cannot make the step of one batch: "));
  }
  position.weighing = static_cast<int64_t>(team.from_leader(static_cast<double>(position.weighing)));
  plan.weighing = static_cast<Weighing>(position.weighing);
}

int train_with(Team& team, const Flags& flags, Plan plan, Position position) {
  const bool leads = team.rank() == 0;
  if (leads) check_outputs(flags);
  check_subfolders(flags);
  Optimizer job = load_job(team, flags);
  const Settings settings = settings_of(job, flags.texts("--set"));
  Columns columns(job, flags.text("--columns"));
  Dataset data(flags.texts("--data"), columns, /*held_out=*/false, plan.device);
  std::optional<Dataset> held_out;
  if (leads && flags.has("--eval"))
    held_out.emplace(flags.texts("--eval"), columns, /*held_out=*/true, plan.device);

  position.rows = data.rows();
  position.checksum = data.checksum();
  position.origin = job.steps();
  check_agreement(team, job, flags, plan, position);
  if (position.rows_per_epoch() == 0) {
    throw InputError(c10::str(data.path(), " has ", data.rows(), " rows, so --drop-last leaves no batch of ",
                              position.batch_size));
  }
  position = starting_position(job, flags.file(), position, plan.epochs);
  apply_settings(job, settings, position.settings);
  if (leads) note_dropped_flags(position, plan);
  position.patience = plan.patience;
  if (held_out) take_up_best(position, *held_out, flags.file(), plan);

  // The same on every rank, so that all choose alike.
  const int64_t largest_share = (std::min(position.batch_size, data.rows()) - 1) / team.size() + 1;
  fit_for_training(job, data, largest_share);
  if (position.steps_done == 0) {
    const DryRun dry_run(job.module(), DryRun::Mode::Training);
    const ShortBatch last = position.drop_last ? ShortBatch::Dropped : ShortBatch::Droppable;
    rehearse(flags.file(), data, position.batch_size, last, [&](std::span<const int64_t> rows) {
      if (const auto own = team.share(rows); !own.empty()) loss_of(job, data.batch(own));
    });
  } else if (leads) {
    note(c10::str("resuming ", flags.file(), " after step ", job.steps()));
  }
  if (leads) prepare_evaluation(job, held_out, flags.file(), position.batch_size);
  const Health health(job.module());
  if (leads) check_first_health(job, health, data, largest_share, flags.file());
  choose_weighing(team, job, data, largest_share, plan, position);
  std::optional<BestFile> best;
  if (leads && plan.keeps_best)
    best.emplace(flags.required("--keep-best"), job, *held_out, position.batch_size);
  if (best && best->loss() > position.kept_loss) {
    note(c10::str(best->path(), " lacks epoch ", position.best_epoch,
                  ", which was the best so far, so it gets the best of those to come"));
  }

  catch_stop_signals();
  return Run(team, job, data, held_out, best, health, plan, position).finish();
}

}  // namespace

int train(const std::vector<std::string>& args) {
  const Flags flags(args, "JOB",
                    {"--data", "--columns", "--out", "--epochs", "--batch-size", "--accumulate", "--set",
                     "--seed", "--eval", "--checkpoint-every", "--keep-best", "--patience"},
                    {"--no-shuffle", "--drop-last"});
  flags.required("--data");
  const Plan plan{.out = flags.required("--out"),
                  .epochs = flags.integer("--epochs", 1, 1, kMost),
                  .checkpoint_every = flags.integer("--checkpoint-every", 0, 1),
                  .keeps_best = flags.has("--keep-best"),
                  .patience = flags.integer("--patience", 0, 1, kMost),
                  .device = device_of(flags)};
  const Position position{.batch_size = batch_size_of(flags),
                          .seed = flags.integer("--seed", 0, 0),
                          .shuffle = !flags.has("--no-shuffle"),
                          .accumulate = flags.integer("--accumulate", 1, 1, kMost),
                          .drop_last = flags.has("--drop-last")};
  prepare_torch();
  const std::unique_ptr<Team> team = join_team();
  return team->run([&] { return train_with(*team, flags, plan, position); });
}

}  // namespace scriptoptim
