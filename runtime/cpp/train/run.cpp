#include "train/run.h"

#include <ATen/Context.h>

#include <cmath>
#include <utility>

#include "common/finite.h"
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
         const Plan& plan, const Position& position)
    : team_(team),
      job_(job),
      data_(data),
      held_out_(held_out),
      plan_(plan),
      position_(position),
      progress_(job, plan.epochs, position.steps_per_epoch(), position.steps_done),
      finite_params_(job.params()),
      steps_(job.steps()) {
  std::erase_if(finite_params_, [](const at::Tensor& param) { return !is_finite(param); });
}

int Run::finish() {
  const int64_t steps = plan_.epochs * position_.steps_per_epoch();
  int signal = 0;
  while (position_.steps_done < steps) {
    step();
    if (position_.between_epochs()) end_epoch();
    if (position_.steps_done == steps || out_of_patience_ || (signal = team_.stop_signal()) != 0) break;
    if (plan_.checkpoint_every != 0 && position_.steps_done % plan_.checkpoint_every == 0)
      save(/*finished=*/false);
  }
  const double seconds = progress_.seconds();
  save(/*finished=*/signal == 0);
  if (leads()) summarise(signal, seconds);
  return signal == 0 ? 0 : 128 + signal;
}

void Run::step() {
  if (position_.between_epochs()) position_.loss_sum = position_.loss_rows = 0;
  const std::vector<int64_t> rows = position_.next_rows();
  const uint64_t seed = mix(position_.next_seed(), team_.rank());
  seed_generator(c10::kCPU, seed);
  if (!plan_.device.is_cpu()) seed_generator(plan_.device, seed);
  double loss = 0;
  try {
    loss = team_.step(job_, data_, rows, position_.batch_size, plan_.adds_up);
  } catch (const InputError& error) {
    throw InputError(c10::str("step ", steps_ + 1, " on ", data_.path(), " failed: ", error.what()));
  }
  const int64_t steps_before = std::exchange(steps_, job_.steps());
  if (std::isfinite(loss)) {
    position_.loss_sum += loss * std::ssize(rows);
    position_.loss_rows += std::ssize(rows);
  } else if (steps_ != steps_before) {  // If skip_nonfinite has skipped it, it did no harm.
    abandon(c10::str("the loss is ", std::isnan(loss) ? "NaN" : "infinite", " at step ", steps_));
  }
  ++position_.steps_done;
  if (leads()) progress_.update(position_.steps_done, mean_loss());
}

void Run::end_epoch() {
  const int64_t epoch = position_.steps_done / position_.steps_per_epoch();
  if (position_.loss_rows == 0)
    abandon(c10::str("the loss was NaN or infinite in every batch of epoch ", epoch));
  if (leads()) {
    if (held_out_) {
      evaluation_ = as_input_error([&] { return evaluate(job_, *held_out_, position_.batch_size); },
                                   "evaluation on " + held_out_->path() + " failed: ");
    }
    progress_.end_epoch(position_.steps_done, mean_loss(), evaluation_);
    JsonLine line;
    add_losses(line.add("epoch", epoch));
    add_evaluation(line, evaluation_).add("seconds", progress_.seconds()).print();
  }
  if (const Watched watched = watched_by(job_); watched != Watched::Nothing) {
    const Evaluation last = evaluation_.value_or(Evaluation{mean_loss(), std::nullopt});
    job_.call("report",
              {team_.from_leader(watched == Watched::Loss ? last.loss : last.accuracy.value_or(0))});
  }
  if (evaluation_) judge(epoch);
  if (plan_.patience != 0)
    out_of_patience_ = team_.from_leader(epoch - position_.best_epoch >= plan_.patience) != 0;
}

// A NaN is never the best. The file comes before any checkpoint that counts on it.
void Run::judge(int64_t epoch) {
  const double loss = evaluation_->loss;
  if (loss < position_.best_loss) {
    position_.best_loss = loss;
    position_.best_epoch = epoch;
  }
  if (plan_.keep_best && loss < position_.kept_loss) {
    check_parameters();
    clear_position(job_.module());
    job_.save(*plan_.keep_best);
    position_.kept_loss = loss;
  }
}

// A finite loss can have a gradient that is not, and the next loss would show it too late.
void Run::check_parameters() const {
  if (!std::ranges::all_of(finite_params_, is_finite))
    abandon(c10::str("a parameter is NaN or infinite after step ", steps_));
}

JsonLine& Run::add_losses(JsonLine& line) const {
  line.add("steps", steps_).add("loss", mean_loss());
  if (const std::optional<double> norm = job_.grad_norm()) line.add("grad_norm", *norm);
  return line;
}

void Run::save(bool finished) {
  check_parameters();
  if (leads()) {
    finished ? clear_position(job_.module()) : store_position(job_.module(), position_);
    job_.save(plan_.out);
  }
  saved_steps_ = steps_;
}

void Run::summarise(int signal, double seconds) {
  progress_.clear();
  if (signal != 0) {
    note(c10::str("stopped after step ", steps_, "; to finish the run, pass ", plan_.out, " as the job"));
  }
  if (out_of_patience_)
    note(c10::str("stopping early: eval_loss has not fallen for --patience ", plan_.patience, " epochs"));
  if (signal == 0 && plan_.keep_best && position_.kept_loss == Position::kNoLoss)
    note(*plan_.keep_best + " was not written, since no eval_loss was finite");
  JsonLine line;
  add_losses(line).add("kernel", job_.kernel());
  if (const auto counts = last_step(job_)) line.add_json("last_step", counts->str());
  add_evaluation(line, evaluation_);
  if ((plan_.keep_best || plan_.patience != 0) && position_.best_epoch != 0)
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
