#include "runner/parallel_team.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <csignal>

#include "runner/channel.h"
#include "runner/job_bytes.h"
#include "runner/output.h"

namespace scriptoptim {
namespace {

// Unwinds a rank whose peer has failed.
struct PeerFailed {};

// The numbers that a meeting sums. The census of the gradients follows them.
enum Slot : int64_t { kFaults, kInterrupts, kTerminations, kValue, kCensus };

// Whether the job's loss adds its rows up, as torch's losses do with reduction="sum".
bool adds_up(const Optimizer& job) {
  const c10::IValue reduction = job.module().attr("criterion").toModule().attr("reduction", c10::IValue());
  return reduction.isString() && reduction.toStringRef() == "sum";
}

// Every exchange begins with a meeting, and all meetings look alike. So a rank that fails, wherever it does,
// can attend whichever one the others come to next, and tell them.
class ParallelTeam : public Team {
 public:
  explicit ParallelTeam(const Membership& member) : channel_(member) {}

  int64_t rank() const override { return channel_.rank(); }
  int stop_signal() override { return signal_; }
  double from_leader(double value) override { return meet(rank() == 0 ? value : 0)[kValue].item<double>(); }

  int run(const std::function<int()>& work) override {
    try {
      const int status = work();
      meet(0);
      return status;
    } catch (const PeerFailed&) {
      return report("");
    } catch (const InputError& error) {
      return fail(2, error.what());
    } catch (const std::exception& error) {
      return fail(1, message_of(error));
    }
  }

  Optimizer load(const Flags& flags) override {
    std::optional<Optimizer> job;
    at::Tensor bytes;
    if (rank() == 0) {
      job = Team::load(flags);
      bytes = read_bytes(flags.file());
    }
    const auto size = static_cast<int64_t>(from_leader(job ? static_cast<double>(bytes.numel()) : 0));
    if (!job) bytes = at::empty({size}, at::kByte);
    meet(0);
    channel_.broadcast(bytes);
    return job ? *job : load_artifact(MemoryFile(std::move(bytes)).path(), flags, /*quiet=*/true);
  }

  void agree(const Optimizer& job, const std::vector<std::pair<std::string, std::string>>& facts) override {
    meet(0);
    census_size_ = 3 * std::ssize(job.params());
    for (const auto& [subject, own] : facts) {
      const std::vector<std::string> values = channel_.gather(own);
      const auto other = std::ranges::find_if(values, [&](const auto& value) { return value != values[0]; });
      if (other == values.end()) continue;
      throw InputError(c10::str("ranks disagree on ", subject, ": ", values[0], " on rank 0, but ", *other,
                                " on rank ", other - values.begin()));
    }
  }

  // The first ranks get the rows that are left over, so rank 0, whose buffers are saved, always has some.
  std::span<const int64_t> share(std::span<const int64_t> rows) const override {
    const auto [each, extra] = std::div(std::ssize(rows), channel_.size());
    return rows.subspan(rank() * each + std::min(rank(), extra), each + (rank() < extra));
  }

  double step(Optimizer& job, const Dataset& data, std::span<const int64_t> rows) override {
    const auto call = [&](const std::string& method, std::vector<c10::IValue> arguments) {
      return as_input_error([&] { return job.call(method, std::move(arguments)); });
    };
    const auto [loss, grads] = gradients(job, data, rows);
    if (!job.module().attr("searches").toBool()) {
      call("step", {grads});
      return loss;
    }
    for (bool again = call("_search", {loss, grads, true}).toBool(); again;) {
      const auto [later_loss, later_grads] = gradients(job, data, rows);
      again = call("_search", {later_loss, later_grads, false}).toBool();
    }
    return loss;
  }

 private:
  // The loss and the gradients of all the rows, of which this rank computes its share.
  std::pair<double, c10::IValue> gradients(Optimizer& job, const Dataset& data,
                                           std::span<const int64_t> rows) {
    const std::span<const int64_t> own = share(rows);
    const double weight =
        adds_up(job) ? 1 : static_cast<double>(own.size()) / static_cast<double>(rows.size());
    const std::vector<at::Tensor> params = job.params();
    double loss = 0;
    c10::IValue grads = std::vector<std::optional<at::Tensor>>(params.size());
    if (!own.empty()) {
      const auto result = as_input_error([&] { return job.call("gradients", {data.batch(own)}).toTuple(); });
      loss = result->elements()[0].toTensor().item<double>();
      grads = result->elements()[1];
    }
    const at::Tensor slots = meet(weight * loss, channel_.census(grads));
    return {slots[kValue].item<double>(), channel_.combine(params, grads, weight, slots.slice(0, kCensus))};
  }

  at::Tensor empty_slots() const { return at::zeros({kCensus + census_size_}, at::kDouble); }

  // The slots, summed over the ranks. Throws PeerFailed.
  at::Tensor meet(double value, const at::Tensor& census = {}) {
    const at::Tensor slots = empty_slots();
    double* const numbers = slots.data_ptr<double>();
    numbers[kValue] = value;
    if (const int signal = scriptoptim::stop_signal())
      numbers[signal == SIGINT ? kInterrupts : kTerminations] = 1;
    if (census.defined()) slots.slice(0, kCensus).copy_(census);
    channel_.sum(slots);
    if (numbers[kFaults] > 0) throw PeerFailed();
    signal_ = numbers[kInterrupts] > 0 ? SIGINT : numbers[kTerminations] > 0 ? SIGTERM : 0;
    return slots;
  }

  // Attends the others' next meeting, to tell them of this rank's fault.
  int fail(int status, const std::string& message) {
    const at::Tensor slots = empty_slots();
    slots[kFaults] = 1;
    channel_.sum(slots);
    return report(c10::str(status, message));
  }

  // A fault is a digit for the exit status, then a message. Rank 0 prints the first; all return its status.
  int report(const std::string& own) {
    // torchrun terminates the other ranks as soon as one has exited.
    catch_stop_signals();
    const std::vector<std::string> faults = channel_.gather(own);
    const auto first = std::ranges::find_if_not(faults, &std::string::empty);
    const std::string place =
        first == faults.begin() ? "" : c10::str("on rank ", first - faults.begin(), ": ");
    if (rank() == 0) note(place + first->substr(1));
    return first->front() - '0';
  }

  Channel channel_;
  int64_t census_size_ = 0;
  int signal_ = 0;
};

}  // namespace

std::unique_ptr<Team> join_team() {
  const std::optional<Membership> member = membership_from_environment();
  return member ? std::make_unique<ParallelTeam>(*member) : std::make_unique<Team>();
}

}  // namespace scriptoptim
