// The served artifact: who may touch it when, and when it is saved.
#pragma once

#include <mutex>
#include <shared_mutex>
#include <unordered_set>

#include "embed/engine.h"
#include "embed/optimizer.h"
#include "job/description.h"
#include "server/checkpoints.h"
#include "server/membership.h"
#include "server/message.h"
#include "server/packing.h"
#include "server/values.h"

namespace scriptoptim::server {

class Served {
 public:
  struct Options {
    c10::Device device = c10::kCPU;
    bool serialized = true;
    std::optional<std::string> checkpoint;
    int64_t checkpoint_every = 0;
  };

  Served(Optimizer optimizer, Options options)
      : optimizer_(std::move(optimizer)),
        options_(std::move(options)),
        params_(optimizer_.params()),
        packing_(params_),
        needs_norm_(needs_norm(Description(optimizer_))),
        membership_(host_state(optimizer_.module())) {
    for (const at::Tensor& param : params_) storages_.insert(param.storage().unsafeGetStorageImpl());
    if (options_.checkpoint)
      checkpoints_.emplace(optimizer_.module(), *options_.checkpoint,
                           [this] { return wait_for<std::unique_lock>(); });
  }

  const Options& options() const { return options_; }
  const std::vector<at::Tensor>& params() const { return params_; }
  const Packing& packing() const { return packing_; }

  // Runs `action`, which reads the parameters. In serialized mode no step runs meanwhile.
  template <typename Action>
  auto read(const Action& action) {
    if (!options_.serialized) return action();
    const auto lock = wait_for<std::shared_lock>();
    return action();
  }

  c10::IValue pack_average() {
    return read([&] { return Packing(optimizer_.eval_params()).pack(); });
  }

  bool sums_over_all() const { return Engine(optimizer_.module()).sums_over_all(); }

  Message forward(std::vector<c10::IValue> args, torch::jit::Kwargs kwargs) {
    TORCH_CHECK(optimizer_.is_job(), "the artifact holds no model; save it with model= to call forward");
    // The job's own, in evaluation mode, would move the parameters to their average.
    const torch::jit::Method method = optimizer_.module().attr("model").toModule().get_method("forward");
    // The first of `declared` is self.
    const auto& declared = method.function().getSchema().arguments();
    for (size_t i = 1; i < declared.size(); ++i) {
      const auto named = kwargs.find(declared[i].name());
      c10::IValue* given = i <= args.size() ? &args[i - 1] : named == kwargs.end() ? nullptr : &named->second;
      if (given) *given = fitted(*given, declared[i].type());
    }
    return read([&] {
      Message answer("", method(std::move(args), kwargs));
      // A step may come while the answer is being sent.
      for (at::Tensor& output : answer.tensors) {
        if (output.has_storage() && storages_.contains(output.storage().unsafeGetStorageImpl()))
          output = output.clone();
      }
      return answer;
    });
  }

  // A method that the engine's own lock makes safe and that changes nothing.
  c10::IValue ask(const std::string& method, std::vector<c10::IValue> args) const {
    // Not Optimizer::call, which drops the class of an exception that the trainer is to raise again.
    return optimizer_.module().get_method(method)(std::move(args));
  }

  c10::IValue change(const std::string& method, std::vector<c10::IValue> args) {
    const auto lock = wait_for<std::unique_lock>();
    return ask(method, std::move(args));
  }

  // A step of this server alone.
  bool step(const Gradients& grads) {
    auto lock = wait_for<std::unique_lock>();
    if (needs_norm_) membership_.check_alone();
    return step(grads, std::nullopt, lock);
  }

  // The first round of a cluster's step. Checks `grads`, and returns their share of the sum of squares.
  c10::IValue prepare(const Gradients& grads, const Seat& seat) {
    auto reading = wait_for<std::shared_lock>();
    membership_.check(seat);
    c10::IValue sum_of_squares = ask("_measure", {grads});
    reading.unlock();
    const auto lock = wait_for<std::unique_lock>();
    membership_.begin(seat);
    return sum_of_squares;
  }

  bool commit(const Gradients& grads, const Seat& seat, double sum_of_squares) {
    auto lock = wait_for<std::unique_lock>();
    membership_.commit(seat);
    return step(grads, sum_of_squares, lock);
  }

  void withdraw(const Seat& seat) {
    const auto lock = wait_for<std::unique_lock>();
    membership_.withdraw(seat);
  }

  void regroup(const Seat& seat) {
    const auto lock = wait_for<std::unique_lock>();
    membership_.regroup(seat, optimizer_.steps());
  }

  // The steps so far, and the membership at that moment.
  std::pair<int64_t, Membership::Record> history() {
    const auto lock = wait_for<std::shared_lock>();
    return {optimizer_.steps(), membership_.record()};
  }

  // Ready once the present state is on disk.
  std::shared_future<void> checkpoint() {
    TORCH_CHECK(checkpoints_, "it was started without --checkpoint");
    const auto lock = wait_for<std::unique_lock>();
    return checkpoints_->request();
  }

  // Why the last checkpoint failed. Empty if it did not.
  std::string checkpoint_error() const { return checkpoints_ ? checkpoints_->error() : ""; }

 private:
  static bool needs_norm(const Description& artifact) {
    return artifact.fields.at("max_grad_norm") != "null" || artifact.fields.at("skip_nonfinite") == "true";
  }

  bool step(const Gradients& grads, std::optional<double> sum_of_squares,
            std::unique_lock<std::shared_mutex>& lock) {
    // Version counters stay as they are, or one trainer's step would fail another's backward pass.
    const bool applied = ask("_step", {grads, sum_of_squares, 1.0, /*bump_versions=*/false}).toBool();
    if (applied && options_.checkpoint_every > 0 && optimizer_.steps() % options_.checkpoint_every == 0) {
      const std::shared_future<void> written = checkpoints_->request();
      lock.unlock();
      // A failure is not the trainer's error: its step has happened, and must not be tried again.
      if (options_.checkpoint_every == 1) written.wait();
    }
    return applied;
  }

  // Everyone queues at the turnstile, or a stream of readers would starve the steps.
  template <template <typename> typename Lock>
  Lock<std::shared_mutex> wait_for() {
    const std::lock_guard queued(turnstile_);
    return Lock<std::shared_mutex>(mutex_);
  }

  const Optimizer optimizer_;
  const Options options_;
  const std::vector<at::Tensor> params_;
  const Packing packing_;
  const bool needs_norm_;
  std::unordered_set<const c10::StorageImpl*> storages_;
  Membership membership_;
  std::mutex turnstile_;
  std::shared_mutex mutex_;
  std::optional<Checkpoints> checkpoints_;
};

}  // namespace scriptoptim::server
