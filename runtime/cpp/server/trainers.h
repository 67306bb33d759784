#pragma once

#include <c10/core/thread_pool.h>

#include <memory>
#include <string>

#include "server/admission.h"

namespace tensorpipe {
class Context;
}

namespace scriptoptim::server {

class Served;
class Trainer;

// Serves `served` over RPC to the trainers that have been admitted.
class Trainers {
 public:
  explicit Trainers(Served& served);
  ~Trainers();

  std::shared_ptr<Guest> add(std::shared_ptr<Socket> control, std::string ticket);

 private:
  friend class Trainer;

  Served& served_;
  size_t request_limit_;
  // Tells a trainer that two of its addresses are one server.
  std::string identity_;
  std::unique_ptr<tensorpipe::Context> network_;
  c10::ThreadPool workers_;
};

}  // namespace scriptoptim::server
