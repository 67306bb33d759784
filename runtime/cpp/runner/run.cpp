#include "runner/run.h"

#include <ATen/Context.h>

#include <cmath>
#include <utility>

#include "runner/evaluate.h"
#include "runner/output.h"
#include "runner/random.h"

namespace scriptoptim {
namespace {

bool is_finite(const at::Tensor& param) {
  if (param.numel() == 0) return true;
  // Unlike isfinite(), this makes no temporary of the parameter's size. Both ends are NaN if any element is.
  const at::Tensor values = param.detach();
  const auto [least, greatest] = (values.is_complex() ? values.abs() : values).aminmax();
  return std::isfinite(least.item<double>()) && std::isfinite(greatest.item<double>());
}

void seed_generator(c10::Device device, uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(seed);
}

JsonLine& add_evaluation(JsonLine& line, const std::optional<Evaluation>& evaluation) {
  if (evaluation) line.add("eval_loss", evaluation->loss);
  if (evaluation && evaluation->accuracy) line.add("eval_accuracy", *evaluation->accuracy);
  return line;
}

}  // namespace

Run::Run(Team& team, Optimizer& job, const Dataset& data, const std::optional<Dataset>& held_out,
         const Plan& plan, const Place& place)
    : team_(team),
      job_(job),
      data_(data),
      held_out_(held_out),
      plan_(plan),
      place_(place),
      progress_(plan.epochs, place.batches_per_epoch(), place.batches_done),
      finite_params_(job.params()),
      steps_(job.steps()) {
  std::erase_if(finite_params_, [](const at::Tensor& param) { return !is_finite(param); });
}

int Run::finish() {
  const int64_t batches = plan_.epochs * place_.batches_per_epoch();
  int signal = 0;
  while (place_.batches_done < batches) {
    step();
    if (place_.between_epochs()) end_epoch();
    if (place_.batches_done == batches || (signal = team_.stop_signal()) != 0) break;
    if (plan_.checkpoint_every != 0 && place_.batches_done % plan_.checkpoint_every == 0)
      save(/*finished=*/false);
  }
  const double seconds = progress_.seconds();
  save(/*finished=*/signal == 0);
  if (leads()) summarise(signal, seconds);
  return signal == 0 ? 0 : 128 + signal;
}

void Run::step() {
  if (place_.between_epochs()) place_.loss_sum = place_.loss_rows = 0;
  const std::vector<int64_t> rows = place_.next_rows();
  const uint64_t seed = mix(place_.next_seed(), team_.rank());
  seed_generator(c10::kCPU, seed);
  if (!plan_.device.is_cpu()) seed_generator(plan_.device, seed);
  double loss = 0;
  try {
    loss = team_.step(job_, data_, rows);
  } catch (const InputError& error) {
    throw InputError(c10::str("step ", steps_ + 1, " on ", data_.path(), " failed: ", error.what()));
  }
  const int64_t steps_before = std::exchange(steps_, job_.steps());
  if (std::isfinite(loss)) {
    place_.loss_sum += loss * std::ssize(rows);
    place_.loss_rows += std::ssize(rows);
  } else if (steps_ != steps_before) {  // If skip_nonfinite has skipped it, it did no harm.
    abandon(c10::str("the loss is ", std::isnan(loss) ? "NaN" : "infinite", " at step ", steps_));
  }
  ++place_.batches_done;
  if (leads()) progress_.update(place_.batches_done, mean_loss());
}

void Run::end_epoch() {
  const int64_t epoch = place_.batches_done / place_.batches_per_epoch();
  if (place_.loss_rows == 0)
    abandon(c10::str("the loss was NaN or infinite in every batch of epoch ", epoch));
  if (leads()) {
    if (held_out_) {
      evaluation_ = as_input_error([&] { return evaluate(job_, *held_out_, place_.batch_size); },
                                   "evaluation on " + held_out_->path() + " failed: ");
    }
    progress_.end_epoch(place_.batches_done, mean_loss(), evaluation_);
    JsonLine line;
    line.add("epoch", epoch).add("steps", steps_).add("loss", mean_loss());
    add_evaluation(line, evaluation_).add("seconds", progress_.seconds()).print();
  }
  if (const Watched watched = watched_by(job_); watched != Watched::Nothing) {
    const Evaluation last = evaluation_.value_or(Evaluation{mean_loss(), std::nullopt});
    job_.call("report",
              {team_.from_leader(watched == Watched::Loss ? last.loss : last.accuracy.value_or(0))});
  }
}

void Run::save(bool finished) {
  // A finite loss can have a gradient that is not, and the next loss would show it too late.
  if (!std::ranges::all_of(finite_params_, is_finite)) {
    abandon(c10::str("a parameter is NaN or infinite after step ", steps_));
  }
  if (leads()) {
    finished ? clear_place(job_.module()) : store_place(job_.module(), place_);
    job_.save(plan_.out);
  }
  saved_steps_ = steps_;
}

void Run::summarise(int signal, double seconds) {
  progress_.clear();
  if (signal != 0) {
    note(c10::str("stopped after step ", steps_, "; to finish the run, pass ", plan_.out, " as the job"));
  }
  JsonLine line;
  line.add("steps", steps_).add("loss", mean_loss()).add("kernel", job_.kernel());
  add_evaluation(line, evaluation_).add("seconds", seconds).add("finished", signal == 0).print();
}

void Run::abandon(const std::string& cause) const {
  throw std::runtime_error(
      saved_steps_ ? c10::str(cause, "; ", plan_.out, " keeps the checkpoint of step ", *saved_steps_)
                   : c10::str(cause, "; ", plan_.out, " was not written"));
}

}  // namespace scriptoptim
