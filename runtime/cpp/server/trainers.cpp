#include "server/trainers.h"

#include <ATen/Parallel.h>
#include <torch/csrc/jit/runtime/jit_exception.h>

#include <future>

#include "server/message.h"
#include "server/methods.h"

namespace scriptoptim::server {
namespace {

constexpr int kWorkerThreads = 8;
constexpr size_t kRequestAllowance = 1 << 30;

// The class that the trainer raises.
std::string python_class(const std::exception& error) {
  if (const auto* scripted = dynamic_cast<const torch::jit::JITException*>(&error))
    return c10::QualifiedName(scripted->getPythonClassName().value_or("RuntimeError")).name();
  if (dynamic_cast<const c10::TypeError*>(&error)) return "TypeError";
  return dynamic_cast<const c10::ValueError*>(&error) ? "ValueError" : "RuntimeError";
}

Outgoing respond(Methods& methods, Message request) {
  try {
    return Outgoing(methods.answer(std::move(request)));
  } catch (const std::exception& error) {
    return Outgoing({python_class(error), message_of(error)});
  }
}

}  // namespace

Trainers::Trainers(Served& served)
    : served_(served),
      request_limit_(kRequestAllowance + 2 * bytes_of(served.params())),
      workers_(kWorkerThreads, -1, [] { at::init_num_threads(); }) {}

Trainers::~Trainers() {
  for (const Connection& connection : connections_) {
    if (const auto socket = connection.socket.lock()) socket->hang_up();
  }
}

void Trainers::add(std::shared_ptr<Socket> socket) {
  connections_.remove_if([](const Connection& connection) { return connection.socket.expired(); });
  connections_.push_back({socket, std::jthread([this, socket] { converse(*socket); })});
}

void Trainers::converse(const Socket& socket) {
  socket.write_line("ok");
  Methods methods(served_, socket.peer().str());
  try {
    while (true) {
      Message request = receive(socket, request_limit_);
      // Shared, as the worker may still hold it when its result has been taken.
      const auto call = std::make_shared<std::packaged_task<Outgoing()>>(
          [&] { return respond(methods, std::move(request)); });
      std::future<Outgoing> answer = call->get_future();
      workers_.run([call] { (*call)(); });
      answer.get().send(socket);
    }
  } catch (const std::exception& error) {
    try {
      Outgoing({"ConnectionError", message_of(error)}).send(socket);
    } catch (const std::exception&) {
      // The usual end: the trainer has gone, and there is nobody to tell.
    }
  }
}

}  // namespace scriptoptim::server
