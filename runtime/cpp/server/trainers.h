#pragma once

#include <c10/core/thread_pool.h>

#include <memory>
#include <string>

#include "server/door.h"

namespace tensorpipe {
class Context;
}

namespace scriptoptim::server {

class Shard;
class Trainer;

// Serves `shard` over RPC to the trainers that the door admits.
class Trainers {
 public:
  explicit Trainers(Shard& shard);
  ~Trainers();

  std::shared_ptr<Guest> add(std::shared_ptr<Socket> door, std::string ticket);

 private:
  friend class Trainer;

  Shard& shard_;
  size_t request_limit_;
  // Tells a trainer that two of its addresses are one server.
  std::string identity_;
  std::unique_ptr<tensorpipe::Context> network_;
  c10::ThreadPool workers_;
};

}  // namespace scriptoptim::server
