#include "train/run.h"

#include <ATen/Context.h>

#include <cmath>
#include <utility>

#include "common/output.h"
#include "data/random.h"
#include "job/description.h"
#include "job/evaluate.h"

namespace scriptoptim {
namespace {

void seed_generator(c10::Device device, uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(seed);
}

// How many parameters each kernel stepped last time. Format 1 does not count them.
std::optional<JsonLine> last_step(const Optimizer& job) {
  const Description::Fields fields = Description(job).fields;
  if (!fields.contains("last_step")) return std::nullopt;
  const Description::Fields counts = Description::fields_of(fields.at("last_step"));
  const auto count = [&](const char* kernel) -> int64_t { return std::stoll(counts.at(kernel)); };
  return JsonLine().add("native", count("native")).add("portable", count("portable"));
}

}  // namespace

Run::Run(Team& team, Optimizer& job, const Dataset& data, const std::optional<Dataset>& held_out,
         std::optional<BestFile>& best, const Health& health, const Plan& plan, const Position& position)
    : team_(team),
      job_(job),
      data_(data),
      held_out_(held_out),
      best_(best),
      health_(health),
      plan_(plan),
      position_(position),
      progress_(job, plan.epochs, position.steps_per_epoch(), position.steps_done),
      before_step_(job.module()),
      steps_(job.steps()) {}

int Run::finish() {
  int signal = 0;
  try {
    signal = train();
  } catch (const DataLost&) {
    rescue();
    throw;
  } catch (const PeerFailed& failure) {
    if (failure.lost_data) rescue();
    throw;
  }
  const double seconds = progress_.seconds();
  save(/*finished=*/signal == 0);
  if (leads()) summarise(signal, seconds);
  return signal == 0 ? 0 : 128 + signal;
}

// Returns the signal that has stopped it, or 0.
int Run::train() {
  const int64_t steps = plan_.epochs * position_.steps_per_epoch();
  if (position_.evaluation_due) end_epoch();
  while (position_.steps_done < steps && !out_of_patience_) {
    step();
    if (position_.between_epochs()) end_epoch();
    if (position_.steps_done == steps || out_of_patience_) break;
    if (const int signal = team_.stop_signal()) return signal;
    if (plan_.checkpoint_every != 0 && position_.steps_done % plan_.checkpoint_every == 0)
      save(/*finished=*/false);
  }
  return 0;
}

void Run::step() {
  if (position_.between_epochs()) position_.loss_sum = position_.loss_rows = 0;
  const std::vector<int64_t> rows = position_.next_rows();
  const uint64_t seed = mix(position_.next_seed(), team_.rank());
  seed_generator(c10::kCPU, seed);
  if (!plan_.device.is_cpu()) seed_generator(plan_.device, seed);
  before_step_.refresh();
  std::optional<double> loss;
  try {
    loss = team_.step(job_, data_, rows, position_.batch_size, plan_.weighing);
  } catch (const InputError& error) {
    throw InputError(c10::str("step ", steps_ + 1, " on ", data_.path(), " failed: ", error.what()));
  } catch (...) {
    before_step_.put_copies();  // For a checkpoint, after some of the step's batches.
    throw;
  }
  if (const int64_t before = std::exchange(steps_, job_.steps()); steps_ == before) {
    // The forward pass may have put a NaN into a batch norm's statistics.
    before_step_.put_copies();
    ++(loss ? skipped_ : passed_over_);
  } else if (std::isfinite(*loss)) {
    position_.loss_sum += *loss * std::ssize(rows);
    position_.loss_rows += std::ssize(rows);
  } else {
    abandon(c10::str("the loss is ", std::isnan(*loss) ? "NaN" : "infinite", " at step ", steps_));
  }
  ++position_.steps_done;
  if (leads()) progress_.update(position_.steps_done, mean_loss());
}

void Run::end_epoch() {
  const int64_t epoch = position_.steps_done / position_.steps_per_epoch();
  if (position_.loss_rows == 0) {
    abandon(
        c10::str(skipped_ == 0 ? "the labels were all ignored" : "the loss or a gradient was NaN or infinite",
                 " in every batch of epoch ", epoch));
  }
  if (leads()) {
    position_.evaluation_due = true;
    if (held_out_) evaluation_ = evaluate_held_out();
    progress_.end_epoch(position_.steps_done, mean_loss(), evaluation_);
    JsonLine line;
    add_losses(line.add("epoch", epoch));
    add_evaluation(line, evaluation_).add("seconds", progress_.seconds()).print();
  }
  position_.evaluation_due = false;
  if (const Watched watched = watched_by(job_); watched != Watched::Nothing) {
    const Evaluation last = evaluation_.value_or(Evaluation{mean_loss(), std::nullopt});
    job_.call("report",
              {team_.from_leader(watched == Watched::Loss ? last.loss : last.accuracy.value_or(0))});
  }
  if (evaluation_) judge(epoch);
  if (plan_.patience != 0)
    out_of_patience_ = team_.from_leader(epoch - position_.best_epoch >= plan_.patience) != 0;
}

Evaluation Run::evaluate_held_out() try {
  return evaluate(job_, *held_out_, position_.batch_size);
} catch (const DataLost&) {
  throw;
} catch (const std::exception& error) {
  throw InputError("evaluation on " + held_out_->path() + " failed: " + message_of(error));
}

// A NaN is never the best. The file comes before any checkpoint that counts on it.
void Run::judge(int64_t epoch) {
  const double loss = evaluation_->loss;
  if (loss < position_.best_loss) {
    position_.best_loss = loss;
    position_.best_epoch = epoch;
  }
  if (!best_) return;
  if (loss < best_->loss()) {
    check_health();
    clear_position(job_.module());
    best_->offer(loss);
  }
  position_.kept_loss = best_->loss();
}

// A finite loss can have a gradient that is not, and the next loss would show it too late. A batch norm's
// statistics show in no loss of training at all.
void Run::check_health() const {
  try {
    health_.check(job_.module());
  } catch (const std::runtime_error& fault) {
    abandon(c10::str(fault.what(), " after step ", steps_));
  }
}

JsonLine& Run::add_losses(JsonLine& line) const {
  const int64_t skipped = std::stoll(Description(job_).fields.at("skipped"));
  line.add("steps", steps_).add("skipped", skipped).add("loss", mean_loss());
  if (const std::optional<double> norm = job_.grad_norm()) line.add("grad_norm", *norm);
  return line;
}

void Run::save(bool finished) {
  if (leads()) {
    check_health();
    finished ? clear_position(job_.module()) : store_position(job_.module(), position_);
    job_.save(plan_.out);
  }
  saved_steps_ = steps_;
}

// Saves a run that has lost its data. It throws nothing, since the other ranks wait to hear of that first
// fault.
void Run::rescue() {
  if (!leads()) return;
  progress_.clear();
  try {
    save(/*finished=*/false);
    note(c10::str("stopped after step ", steps_, "; to finish the run, put the data back and pass ",
                  plan_.out, " as the job"));
  } catch (const std::exception& error) {
    note(message_of(error));
  }
}

void Run::summarise(int signal, double seconds) {
  progress_.clear();
  if (signal != 0) {
    note(c10::str("stopped after step ", steps_, "; to finish the run, pass ", plan_.out, " as the job"));
  }
  if (out_of_patience_)
    note(c10::str("stopping early: eval_loss has not fallen for --patience ", plan_.patience, " epochs"));
  if (skipped_ != 0)
    note(c10::str("skipped ", skipped_, " of the steps, as their gradients were NaN or infinite"));
  if (passed_over_ != 0)
    note(c10::str("passed over ", passed_over_, " of the steps, as their labels were all ignored"));
  if (signal == 0 && best_ && best_->loss() == Position::kNoLoss)
    note(best_->path() + " was not written, since no eval_loss was finite");
  if (signal == 0 && best_ && best_->loss() < position_.best_loss)
    note(
        c10::str(best_->path(), " keeps a better job than this run's, with an eval_loss of ", best_->loss()));
  JsonLine line;
  add_losses(line).add("kernel", job_.kernel());
  if (const auto counts = last_step(job_)) line.add_json("last_step", counts->str());
  add_evaluation(line, evaluation_);
  if ((plan_.keeps_best || plan_.patience != 0) && position_.best_epoch != 0)
    line.add("best_epoch", position_.best_epoch).add("best_eval_loss", position_.best_loss);
  if (plan_.patience != 0) line.add("stopped_early", out_of_patience_);
  line.add("seconds", seconds).add("finished", signal == 0).print();
}

void Run::abandon(const std::string& cause) const {
  throw std::runtime_error(
      saved_steps_ ? c10::str(cause, "; ", plan_.out, " keeps the checkpoint of step ", *saved_steps_)
                   : c10::str(cause, "; ", plan_.out, " was not written"));
}

}  // namespace scriptoptim
