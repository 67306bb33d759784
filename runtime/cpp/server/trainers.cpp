#include "server/trainers.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <tensorpipe/channel/basic/factory.h>
#include <tensorpipe/channel/cma/factory.h>
#include <tensorpipe/core/context.h>
#include <tensorpipe/core/listener.h>
#include <tensorpipe/transport/uv/factory.h>
#include <torch/csrc/distributed/autograd/rpc_messages/cleanup_autograd_context_req.h>
#include <torch/csrc/distributed/autograd/rpc_messages/cleanup_autograd_context_resp.h>
#include <torch/csrc/distributed/autograd/rpc_messages/propagate_gradients_req.h>
#include <torch/csrc/distributed/autograd/rpc_messages/propagate_gradients_resp.h>
#include <torch/csrc/distributed/autograd/rpc_messages/rpc_with_autograd.h>
#include <torch/csrc/distributed/rpc/script_call.h>
#include <torch/csrc/distributed/rpc/script_resp.h>
#include <torch/csrc/jit/runtime/jit_exception.h>

#include "server/decoder.h"
#include "server/link.h"
#include "server/methods.h"

namespace scriptoptim::server {
namespace {

namespace autograd = torch::distributed::autograd;
using rpc::MessageType;

constexpr int kWorkerThreads = 8;
constexpr size_t kWorthDirectCopy = 512 << 10;
constexpr size_t kJoinLimit = 4 << 10;
constexpr size_t kRequestAllowance = 1 << 30;

// "ValueError: …", which the trainer raises as that.
std::string python_error(const std::exception& error) {
  std::string name = dynamic_cast<const c10::ValueError*>(&error) ? "ValueError" : "RuntimeError";
  if (const auto* scripted = dynamic_cast<const torch::jit::JITException*>(&error)) {
    name = c10::QualifiedName(scripted->getPythonClassName().value_or(name)).name();
  }
  return name + ": " + message_of(error);
}

// torch rebuilds sparse tensors unchecked, and an index out of range would be written through.
void check_sparse(const at::Tensor& tensor) {
  if (tensor.layout() == at::kStrided) return;
  TORCH_CHECK_VALUE(tensor.is_sparse(), "a tensor has layout ", tensor.layout(),
                    ", but must be dense or COO");
  try {
    at::_validate_sparse_coo_tensor_args(tensor._indices(), tensor._values(), tensor.sizes());
  } catch (const c10::Error& error) {
    TORCH_CHECK_VALUE(false, "a sparse tensor is malformed: ", message_of(error));
  }
}

std::vector<at::Tensor> requiring_grad(std::vector<at::Tensor> tensors) {
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.requires_grad(); });
  return tensors;
}

}  // namespace

// One trainer's connection. Its next request is read only when the last has been answered, so requests need
// no lock, and answers do not pile up for a trainer that has stopped reading. Whatever is pending holds a
// reference, and the last to go takes the trainer's contexts with it.
class Trainer final : public Guest, public std::enable_shared_from_this<Trainer> {
 public:
  Trainer(Trainers& host, std::shared_ptr<Socket> control, std::string ticket)
      : host_(host), control_(std::move(control)), ticket_(std::move(ticket)) {}

  int open() override {
    // On the address that the trainer came to, which under a wildcard --listen is one that it can reach.
    listener_ = host_.network_->listen({"uv://" + control_->local().with_port(0)});
    const std::string address = listener_->address("uv");
    listener_->accept([self = shared_from_this()](const tensorpipe::Error& error, PipePtr pipe) {
      if (error) return dismiss(*self->control_, error.what());
      self->adopt(self->requests_, std::move(pipe));
      self->read_request();
    });
    return std::stoi(address.substr(address.rfind(':') + 1));
  }

  bool has_joined() const override { return joined_; }

  void close() override {
    if (listener_) listener_->close();
    std::unique_lock lock(closing_);
    closed_ = true;
    const auto pipes = {requests_, gradients_};
    // Closing can run callbacks on this thread.
    lock.unlock();
    for (const PipePtr& pipe : pipes) {
      if (pipe) pipe->close();
    }
  }

 private:
  void adopt(PipePtr& slot, PipePtr pipe) {
    std::unique_lock lock(closing_);
    slot = std::move(pipe);
    const bool late = closed_;
    lock.unlock();
    if (late) slot->close();
  }

  void read_request() {
    const size_t limit = joined_ ? host_.request_limit_ : kJoinLimit;
    receive(requests_, limit, [self = shared_from_this()](MessagePtr request, const std::string& failure) {
      if (!request) return dismiss(*self->control_, failure);
      self->host_.workers_.run([self, request = std::move(request)] { self->handle(*request); });
    });
  }

  void handle(rpc::Message& request) {
    const auto next = [self = shared_from_this()] {
      self->joined_ ? self->read_request()
                    : dismiss(*self->control_, "the first call must be a join, with the ticket");
    };
    try {
      const MessagePtr response = respond(request);
      if (!response) return next();
      response->setId(request.id());
      send(requests_, response, next);
    } catch (const std::exception& error) {
      send(requests_, rpc::createExceptionResponse(python_error(error), request.id()), next);
    }
  }

  // Null if the answer comes later.
  MessagePtr respond(rpc::Message& request) {
    for (const at::Tensor& tensor : request.tensors()) check_sparse(tensor);
    switch (request.type()) {
      case MessageType::SCRIPT_CALL:
      case MessageType::FORWARD_AUTOGRAD_REQ:
        return call(request);
      case MessageType::BACKWARD_AUTOGRAD_REQ:
        return backward(request);
      case MessageType::CLEANUP_AUTOGRAD_CONTEXT_REQ:
        methods().release(autograd::CleanupAutogradContextReq::fromMessage(request)->getContextId());
        return autograd::CleanupAutogradContextResp().toMessage();
      default:
        throw std::runtime_error(kOnlyMethods);
    }
  }

  MessagePtr call(rpc::Message& request) {
    const bool in_context = request.type() == MessageType::FORWARD_AUTOGRAD_REQ;
    const at::AutoGradMode mode(in_context);
    const std::vector<at::Tensor> inputs = requiring_grad(request.tensors());
    // A copy, as a model may change its input in place, which a leaf forbids.
    for (at::Tensor& tensor : request.tensors()) {
      tensor = tensor.to(host_.served_.options().device, tensor.scalar_type(), false, tensor.requires_grad());
    }
    const std::unique_ptr<rpc::RpcCommandBase> command = rpc::deserializeRequest(request);
    auto* const envelope = dynamic_cast<autograd::RpcWithAutograd*>(command.get());
    TORCH_CHECK(!envelope || envelope->wrappedMessageType() == MessageType::SCRIPT_CALL, kOnlyMethods);
    const auto& script = static_cast<rpc::ScriptCall&>(envelope ? envelope->wrappedRpc() : *command);
    TORCH_CHECK(script.hasQualifiedName(), kOnlyMethods);

    const std::string& name = script.qualifiedName().name();
    c10::IValue result =
        name == "join" && !joined_ ? join(script.stack()) : methods().call(name, script.stack(), in_context);
    MessagePtr response = rpc::ScriptResp(std::move(result)).toMessage();
    const bool recording = in_context && name == "forward" && script.stack().at(2).toBool();
    for (at::Tensor& tensor : response->tensors()) {
      tensor = (recording ? tensor : tensor.detach()).cpu();
    }
    std::vector<at::Tensor> outputs = requiring_grad(response->tensors());
    if (outputs.empty()) return response;

    // The answer takes the id of the call, which is unique in the trainer's context whatever other servers
    // do.
    const autograd::AutogradMetadata& ids = envelope->autogradMetadata();
    methods().context(ids.autogradContextId).record(ids.autogradMessageId, inputs, std::move(outputs));
    return autograd::RpcWithAutograd(worker_id_, MessageType::FORWARD_AUTOGRAD_RESP, ids, response)
        .toMessage();
  }

  c10::IValue join(const std::vector<c10::IValue>& args) {
    TORCH_CHECK(args.at(0).toStringRef() == ticket_, "the ticket is wrong");
    worker_id_ = static_cast<rpc::worker_id_t>(args.at(1).toInt());
    // Parsed here, as TensorPipe ends the process over an address that it cannot read.
    trainer_url_ = "uv://" + Address::parse(args.at(2).toStringRef()).str();
    listener_->close();
    methods_.emplace(host_.served_);
    joined_ = true;
    return c10::ivalue::Tuple::create(host_.identity_, host_.served_.packing().outlines());
  }

  MessagePtr backward(const rpc::Message& request) {
    Methods& own = methods();
    const auto command = autograd::PropagateGradientsReq::fromMessage(request);
    const autograd::AutogradMetadata& ids = command->getAutogradMetadata();
    std::vector<at::Tensor> grads = host_.served_.read([&] {
      return own.context(ids.autogradContextId)
          .backward(ids.autogradMessageId, command->getGrads(), command->retainGraph());
    });
    if (grads.empty()) return autograd::PropagateGradientsResp().toMessage();

    // The pass goes on in the trainer. Sent under this request's id, the trainer's answer is also ours.
    MessagePtr onward =
        autograd::PropagateGradientsReq(ids, std::move(grads), command->retainGraph()).toMessage();
    onward->setId(request.id());
    if (!gradients_) {
      adopt(gradients_, host_.network_->connect(trainer_url_));
      relay_answers();
    }
    send(gradients_, onward);
    return {};
  }

  void relay_answers() {
    receive(gradients_, host_.request_limit_,
            [self = shared_from_this()](const MessagePtr& answer, const std::string& failure) {
              if (!answer) {
                return dismiss(*self->control_, "it cannot send gradients back to " + self->trainer_url_ +
                                                    "; check the trainer's TP_SOCKET_IFNAME: " + failure);
              }
              send(self->requests_, answer);
              self->relay_answers();
            });
  }

  Methods& methods() {
    TORCH_CHECK(methods_, "the trainer has not joined");
    return *methods_;
  }

  static constexpr char kOnlyMethods[] = "it runs its own methods only, and no operator, Python or RRef call";

  Trainers& host_;
  const std::shared_ptr<Socket> control_;
  const std::string ticket_;
  std::shared_ptr<tensorpipe::Listener> listener_;
  std::mutex closing_;
  bool closed_ = false;
  PipePtr requests_;
  PipePtr gradients_;

  std::atomic<bool> joined_ = false;
  // What this trainer calls this server. Each trainer chooses, so no two servers can clash.
  rpc::worker_id_t worker_id_ = 0;
  std::string trainer_url_;
  std::optional<Methods> methods_;
};

Trainers::Trainers(Served& served)
    : served_(served),
      identity_(random_name()),
      network_(std::make_unique<tensorpipe::Context>(tensorpipe::ContextOptions().name("server"))),
      workers_(kWorkerThreads, -1, [] { at::init_num_threads(); }) {
  const size_t bytes = bytes_of(served.params());
  request_limit_ = kRequestAllowance + 2 * bytes;
  Decoder::install();
  // Not shared memory, which spins on a core, nor multiplexed TCP, which opens sixteen more ports.
  network_->registerTransport(0, "uv", tensorpipe::transport::uv::create());
  network_->registerChannel(0, "basic", tensorpipe::channel::basic::create());
  // Within a machine this saves a copy and costs a round trip.
  if (bytes > kWorthDirectCopy) network_->registerChannel(1, "cma", tensorpipe::channel::cma::create());
}

Trainers::~Trainers() {
  network_->join();
  workers_.waitWorkComplete();
}

std::shared_ptr<Guest> Trainers::add(std::shared_ptr<Socket> control, std::string ticket) {
  return std::make_shared<Trainer>(*this, std::move(control), std::move(ticket));
}

}  // namespace scriptoptim::server
