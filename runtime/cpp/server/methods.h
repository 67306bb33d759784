// All that a trainer can call once it has joined. runtime/distributed/_calls.py has the signatures.
#pragma once

#include <utility>

#include "common/output.h"
#include "server/context.h"
#include "server/served.h"

namespace scriptoptim::server {

// One for each trainer, whose calls run one at a time.
class Methods {
 public:
  // How many exist in the process.
  static inline std::atomic<int> count = 0;

  explicit Methods(Served& served) : served_(served) { ++count; }
  Methods(const Methods&) = delete;
  ~Methods() { --count; }

  c10::IValue call(const std::string& name, const std::vector<c10::IValue>& args, bool in_context) {
    const at::NoGradGuard no_grad;
    if (name == "pull") return served_.read([&] { return served_.packing().pack(); });
    if (name == "pull_average") return served_.pack_average();
    if (name == "push") return served_.step(pushed(args), std::nullopt);
    if (name == "step") return served_.step(recorded(args), std::nullopt);
    if (name == "prepare_push" || name == "prepare_step") {
      prepared_.reset();
      return prepare(name == "prepare_push" ? pushed(args) : recorded(args));
    }
    if (name == "commit") return commit(args.at(0).toDouble());
    if (name == "forward") return forward(args, in_context);
    if (name == "get_option") return served_.ask(name, args);
    if (name == "set_option" || name == "report") return served_.change(name, args);
    if (name == "describe") return describe();
    TORCH_CHECK(name == "checkpoint", "'", name, "' is not a method that it serves");
    served_.checkpoint().get();
    return {};
  }

  Context& context(int64_t id) { return contexts_.try_emplace(id, served_.params()).first->second; }
  void release(int64_t id) { contexts_.erase(id); }

 private:
  Gradients pushed(const std::vector<c10::IValue>& args) const {
    return served_.packing().unpack(args.at(0).toTensorVector(), args.at(1).toIntVector(),
                                    args.at(2).toIntVector());
  }

  // A server that took no part in the context steps with no gradients, so that all schedules keep in time.
  Gradients recorded(const std::vector<c10::IValue>& args) const {
    const auto found = contexts_.find(args.at(0).toInt());
    return found == contexts_.end() ? Context(served_.params()).grads() : found->second.grads();
  }

  // With several servers, each checks and measures its gradients first, and none steps unless all can. A
  // large push comes this way too. No lock is held in between, so a trainer that stops there holds nobody up.
  c10::IValue prepare(Gradients grads) {
    c10::IValue sum_of_squares = served_.measure(grads);
    prepared_ = std::move(grads);
    return sum_of_squares;
  }

  bool commit(double sum_of_squares) {
    TORCH_CHECK(prepared_, "no step has been prepared");
    return served_.step(*std::exchange(prepared_, std::nullopt), sum_of_squares);
  }

  c10::IValue forward(const std::vector<c10::IValue>& args, bool in_context) {
    const at::AutoGradMode mode(in_context && args.at(2).toBool());
    torch::jit::Kwargs kwargs;
    for (const auto& entry : args.at(1).toGenericDict()) kwargs[entry.key().toStringRef()] = entry.value();
    return served_.forward(args.at(0).toListRef().vec(), kwargs);
  }

  c10::IValue describe() {
    JsonLine server;
    server.add("trainers", count.load()).add("contexts", Context::count.load());
    if (served_.sums_over_all()) server.add("needs_all_parameters", true);
    if (const std::string error = served_.checkpoint_error(); !error.empty()) {
      server.add("checkpoint_error", error);
    }
    return c10::ivalue::Tuple::create(served_.ask("describe", {}), server.str());
  }

  Served& served_;
  std::unordered_map<int64_t, Context> contexts_;
  std::optional<Gradients> prepared_;
};

}  // namespace scriptoptim::server
