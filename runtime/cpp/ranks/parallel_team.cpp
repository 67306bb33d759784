#include "ranks/parallel_team.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "common/output.h"
#include "ranks/channel.h"
#include "ranks/job_bytes.h"

namespace scriptoptim {
namespace {

// The numbers that a meeting sums. The census of the gradients follows them.
enum Slot : int64_t {
  kFaults,
  kLostData,
  kValue,
  kWeight,
  kSignals,
  kCensus = kSignals + kStopSignals.size()
};

// Every exchange begins with a meeting, and all meetings look alike. So a rank that fails, wherever it does,
// can attend whichever one the others come to next, and tell them.
class ParallelTeam : public Team {
 public:
  explicit ParallelTeam(const Membership& member) : channel_(member) {}

  int64_t rank() const override { return channel_.rank(); }
  int64_t size() const override { return channel_.size(); }
  int stop_signal() override { return signal_; }
  double from_leader(double value) override { return meet(rank() == 0 ? value : 0)[kValue].item<double>(); }

  int run(const std::function<int()>& work) override {
    try {
      const int status = work();
      meet(0);
      return status;
    } catch (const PeerFailed&) {
      return report("");
    } catch (const DataLost& error) {
      return fail(1, error.what(), /*lost_data=*/true);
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

 private:
  std::optional<LossAndGradients> total(const Optimizer& job, PartSum own) override {
    const c10::IValue grads = own.grads();
    const at::Tensor slots = meet(own.loss(), own.weight(), channel_.census(grads));
    if (slots[kWeight].item<double>() == 0) return std::nullopt;
    const double normaliser = own.normaliser(slots[kWeight].item<double>());
    return LossAndGradients{
        slots[kValue].item<double>() * normaliser,
        channel_.combine(job.params(), grads, own.scale() * normaliser, slots.slice(0, kCensus))};
  }

  at::Tensor empty_slots() const { return at::zeros({kCensus + census_size_}, at::kDouble); }

  // The slots, summed over the ranks. Throws PeerFailed.
  at::Tensor meet(double value, double weight = 0, const at::Tensor& census = {}) {
    const at::Tensor slots = empty_slots();
    double* const numbers = slots.data_ptr<double>();
    numbers[kValue] = value;
    numbers[kWeight] = weight;
    for (size_t i = 0; i < kStopSignals.size(); ++i)
      numbers[kSignals + i] = kStopSignals[i] == scriptoptim::stop_signal();
    if (census.defined()) slots.slice(0, kCensus).copy_(census);
    channel_.sum(slots);
    if (numbers[kFaults] > 0) throw PeerFailed{numbers[kLostData] == numbers[kFaults]};
    for (size_t i = kStopSignals.size(); i-- > 0;) {
      if (numbers[kSignals + i] > 0) signal_ = kStopSignals[i];
    }
    return slots;
  }

  // Attends the others' next meeting, to tell them of this rank's fault.
  int fail(int status, const std::string& message, bool lost_data = false) {
    const at::Tensor slots = empty_slots();
    slots[kFaults] = 1;
    slots[kLostData] = lost_data ? 1 : 0;
    channel_.sum(slots);
    return report(c10::str(status, message));
  }

  // A fault is a digit for the exit status, then a message. Rank 0 prints the first; all return its status.
  int report(const std::string& own) {
    // torchrun terminates the other ranks as soon as one has exited.
    catch_stop_signals();
    const std::vector<std::string> faults = channel_.gather(own);
    const auto first = std::ranges::find_if_not(faults, &std::string::empty);
    const std::string where =
        first == faults.begin() ? "" : c10::str("on rank ", first - faults.begin(), ": ");
    if (rank() == 0) note(where + first->substr(1));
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
