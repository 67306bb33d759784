// A request or an answer, and how it travels. _client/message.py is the trainer's side.
//
//   the sizes of head and body, in 8 bytes each
//   head: the value (name, tensors' outlines)         body: a value; see values.h
//   the tensors' memory
//   one byte: 1, or 0 if the sender gave up meanwhile, so that its tensors may have changed under the message
//
// An outline is (requires_grad, dtype, shape, strides), with no gaps between the elements. That of a sparse
// tensor is (requires_grad, "sparse", shape, coalesced, its indices' outline, its values' outline).
#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <vector>

#include "common/socket.h"
#include "server/values.h"

namespace scriptoptim::server {

struct Message {
  Message() = default;
  Message(std::string own_name, const c10::IValue& value) : name(std::move(own_name)) {
    body = encode(value, tensors);
  }

  c10::IValue value() const { return decode(body, tensors); }

  // A request's method. For an answer, the Python class of its error, or empty.
  std::string name;
  std::string body;
  std::vector<at::Tensor> tensors;
};

// As in Python, without "torch.".
std::string dtype_name(const at::Tensor& tensor);

// A message that is ready to go, so that only the connection can still fail.
class Outgoing {
 public:
  explicit Outgoing(Message message);
  void send(const Socket& socket);

 private:
  c10::IValue outline(const at::Tensor& tensor);

  std::string head_;
  std::string body_;
  std::vector<at::Tensor> blocks_;
};

// Waits for a message of at most `limit` bytes. After an exception the connection is of no more use.
// Sparse tensors are not checked.
Message receive(const Socket& socket, size_t limit);

}  // namespace scriptoptim::server
