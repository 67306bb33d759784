// All that a connection can call once it has given the token.
#pragma once

#include <ATen/ops/_validate_sparse_coo_tensor_args.h>

#include <utility>

#include "common/output.h"
#include "server/context.h"
#include "server/served.h"
#include "server/token.h"

namespace scriptoptim::server {

// One for each connection, whose calls run one at a time.
class Methods {
 public:
  // `peer` is the connection's address, for the log.
  Methods(Served& served, std::string peer) : served_(served), peer_(std::move(peer)) {}
  Methods(const Methods&) = delete;
  ~Methods() {
    if (joined_) note(c10::str("the trainer at ", peer_, " left; trainers: ", --trainers_));
  }

  Message answer(Message request) {
    // `scriptoptim-run status` asks this, and is no trainer.
    TORCH_CHECK(joined_ || request.name == "join" || request.name == "describe",
                "the trainer has not joined");
    std::ranges::for_each(request.tensors, check_sparse);
    const std::vector<at::Tensor> leaves = requiring_grad(request.tensors);
    // A copy of those, as a model may change its input in place, which a leaf forbids.
    for (at::Tensor& tensor : request.tensors)
      tensor = tensor.to(served_.options().device, tensor.scalar_type(), false, tensor.requires_grad());
    const Arguments args = request.value().toTupleRef().elements().asArrayRef().vec();
    if (request.name == "forward") return forward(args, leaves);
    const at::NoGradGuard no_grad;
    return {"", call(request.name, args)};
  }

 private:
  using Arguments = std::vector<c10::IValue>;

  struct Prepared {
    Seat seat;
    Gradients grads;
  };

  static constexpr int kMaxTrainers = 256;

  // An index out of range would be written through.
  static void check_sparse(const at::Tensor& tensor) {
    if (!tensor.is_sparse()) return;
    try {
      at::_validate_sparse_coo_tensor_args(tensor._indices(), tensor._values(), tensor.sizes());
    } catch (const c10::Error& error) {
      TORCH_CHECK_VALUE(false, "a sparse tensor is malformed: ", message_of(error));
    }
  }

  static std::vector<at::Tensor> requiring_grad(std::vector<at::Tensor> tensors) {
    std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.requires_grad(); });
    return tensors;
  }

  // None becomes an undefined tensor.
  static std::vector<at::Tensor> tensors_in(const c10::IValue& list) {
    std::vector<at::Tensor> tensors;
    for (const c10::IValue& item : list.toListRef())
      tensors.push_back(item.isNone() ? at::Tensor() : item.toTensor());
    return tensors;
  }

  static Seat seat_in(const c10::IValue& list) {
    const std::vector<int64_t> numbers = list.toIntVector();
    return {numbers.at(0), numbers.at(1), numbers.at(2)};
  }

  c10::IValue call(const std::string& name, const Arguments& args) {
    if (name == "pull") return served_.read([&] { return served_.packing().pack(); });
    if (name == "pull_average") return served_.pack_average();
    if (name == "step") return served_.step(gradients(args.at(0)));
    if (name == "prepare") return prepare(args.at(0), seat_in(args.at(1)));
    if (name == "commit") return commit(args.at(0).toDouble());
    if (name == "backward") return backward(args);
    if (name == "get_option") return served_.ask(name, args);
    if (name == "set_option" || name == "report") return served_.change(name, args);
    if (name == "describe") return describe();
    if (name == "history") return history();
    if (name == "join") return join();
    if (name == "release") {
      for (const int64_t id : args.at(0).toIntVector()) contexts_.erase(id);
    } else if (name == "accumulate") {
      recorded(args.at(0)).accumulate(args.at(1).toInt());
    } else if (name == "withdraw") {
      if (prepared_) served_.withdraw(std::exchange(prepared_, std::nullopt)->seat);
    } else if (name == "regroup") {
      served_.regroup(seat_in(args.at(0)));
    } else {
      TORCH_CHECK(name == "checkpoint", in_quotes(name), " is not a method that it serves");
      served_.checkpoint().get();
    }
    return {};
  }

  c10::IValue join() {
    TORCH_CHECK(!joined_, "the trainer has joined already");
    int before = trainers_;
    do {
      TORCH_CHECK(before < kMaxTrainers, "it has ", kMaxTrainers, " trainers, which is the limit");
    } while (!trainers_.compare_exchange_weak(before, before + 1));
    joined_ = true;
    note(c10::str("the trainer at ", peer_, " joined; trainers: ", before + 1));
    // Tells a trainer that two of its addresses are one server.
    static const std::string identity = random_name();
    return c10::ivalue::Tuple::create(identity, served_.packing().outlines());
  }

  Context& recorded(const c10::IValue& id) {
    const auto found = contexts_.find(id.toInt());
    TORCH_CHECK(found != contexts_.end(), "backward reached a forward call whose context has ended");
    return found->second;
  }

  // `source` is what the trainer has packed, or the id of a context. A server that took no part in that
  // steps with no gradients, so that all schedules keep in time.
  Gradients gradients(const c10::IValue& source) const {
    if (source.isInt()) {
      const auto found = contexts_.find(source.toInt());
      return found == contexts_.end() ? Context(served_.params()).grads() : found->second.grads();
    }
    const auto& packed = source.toTupleRef().elements();
    return served_.packing().unpack(tensors_in(packed.at(0)), packed.at(1).toIntVector(),
                                    packed.at(2).toIntVector());
  }

  // With several servers, each checks and measures its gradients first, and none steps unless all can. No
  // lock is held in between, so a trainer that stops there holds nobody up.
  c10::IValue prepare(const c10::IValue& source, const Seat& seat) {
    prepared_.reset();
    Gradients grads = gradients(source);
    c10::IValue sum_of_squares = served_.prepare(grads, seat);
    prepared_ = Prepared{seat, std::move(grads)};
    return sum_of_squares;
  }

  bool commit(double sum_of_squares) {
    TORCH_CHECK(prepared_, "no step has been prepared");
    const Prepared step = *std::exchange(prepared_, std::nullopt);
    return served_.commit(step.grads, step.seat, sum_of_squares);
  }

  // (args, kwargs, the context or None, the trainer's number for this call)
  Message forward(const Arguments& args, const std::vector<at::Tensor>& leaves) {
    const bool recording = !args.at(2).isNone();
    const at::AutoGradMode mode(recording);
    torch::jit::Kwargs kwargs;
    for (const auto& entry : args.at(1).toGenericDict()) kwargs[entry.key().toStringRef()] = entry.value();
    Message result = served_.forward(args.at(0).toTupleRef().elements().asArrayRef().vec(), kwargs);
    if (!recording) {
      for (at::Tensor& output : result.tensors) output = output.detach();
    } else if (std::vector<at::Tensor> outputs = requiring_grad(result.tensors); !outputs.empty()) {
      Context& context = contexts_.try_emplace(args[2].toInt(), served_.params()).first->second;
      context.record(args.at(3).toInt(), leaves, std::move(outputs));
    }
    return result;
  }

  // (the context, the call's number, its outputs' gradients, retain_graph)
  c10::IValue backward(const Arguments& args) {
    Context& own = recorded(args.at(0));
    return served_.read(
        [&] { return own.backward(args.at(1).toInt(), tensors_in(args.at(2)), args.at(3).toBool()); });
  }

  std::vector<int64_t> history() {
    const auto [steps, record] = served_.history();
    return {steps, record.seat.cluster, record.seat.place, record.seat.size, record.base, record.open};
  }

  std::string describe() {
    JsonLine server;
    server.add("trainers", trainers_.load()).add("contexts", Context::count.load());
    if (const Seat seat = served_.history().second.seat; seat.cluster != 0)
      server.add_json("cluster", JsonLine().add("place", seat.place).add("size", seat.size).str());
    if (served_.sums_over_all()) server.add("needs_all_parameters", true);
    if (const std::string error = served_.checkpoint_error(); !error.empty())
      server.add("checkpoint_error", error);
    const std::string artifact = served_.ask("describe", {}).toStringRef();
    return artifact.substr(0, artifact.rfind('}')) + ", \"server\": " + server.str() + "}";
  }

  static inline std::atomic<int> trainers_ = 0;

  Served& served_;
  const std::string peer_;
  bool joined_ = false;
  std::unordered_map<int64_t, Context> contexts_;
  std::optional<Prepared> prepared_;
};

}  // namespace scriptoptim::server
