// torch's RPC messages over a TensorPipe pipe, framed as TensorPipeAgent frames them.
//
// The server does without that agent, which tells a handler neither who is calling nor who has gone,
// allocates whatever a peer announces, and needs worker ids that are unique for ever.
#pragma once

#include <tensorpipe/core/pipe.h>
#include <torch/csrc/distributed/rpc/tensorpipe_utils.h>

#include <iomanip>

#include "embed/message.h"

namespace scriptoptim::server {

namespace rpc = torch::distributed::rpc;
using MessagePtr = c10::intrusive_ptr<rpc::Message>;
using PipePtr = std::shared_ptr<tensorpipe::Pipe>;

// Calls `done` once the message's memory is free. A failure to write shows as a failure of the pipe's next
// read.
inline void send(const PipePtr& pipe, const MessagePtr& message, std::function<void()> done = [] {}) {
  auto [wire, buffers] = rpc::tensorpipeSerialize(message, {}, {});
  auto kept = std::make_shared<rpc::TensorpipeWriteBuffers>(std::move(buffers));
  pipe->write(std::move(wire), [kept, done](const tensorpipe::Error&) mutable {
    kept.reset();
    done();
  });
}

// Reads one message of at most `limit` bytes. `done` gets it, or null and the reason, on TensorPipe's own
// thread, where an exception would end the process.
inline void receive(const PipePtr& pipe, size_t limit, std::function<void(MessagePtr, std::string)> done) {
  pipe->readDescriptor([=](const tensorpipe::Error& error, tensorpipe::Descriptor descriptor) {
    if (error) return done({}, error.what());
    try {
      double bytes = 0;
      for (const auto& payload : descriptor.payloads) bytes += payload.length;
      for (const auto& tensor : descriptor.tensors) bytes += tensor.length;
      TORCH_CHECK(bytes <= limit, "a request of ", std::fixed, std::setprecision(0), bytes,
                  " bytes is over the limit of ", limit);
      auto [allocation, buffers] = rpc::tensorpipeAllocate(descriptor, {});
      auto kept = std::make_shared<rpc::TensorpipeReadBuffers>(std::move(buffers));
      pipe->read(std::move(allocation), [done, kept, descriptor](const tensorpipe::Error& read_error) {
        if (read_error) return done({}, read_error.what());
        try {
          done(rpc::tensorpipeDeserialize(descriptor, std::move(*kept)), "");
        } catch (const std::exception& failure) {
          done({}, message_of(failure));
        }
      });
    } catch (const std::exception& failure) {
      done({}, message_of(failure));
    }
  });
}

}  // namespace scriptoptim::server
