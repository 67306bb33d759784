#pragma once

#include <c10/core/thread_pool.h>

#include <list>
#include <memory>
#include <thread>

#include "common/socket.h"

namespace scriptoptim::server {

class Served;

// Answers the connections that have been admitted. Each has a thread that reads its next request only when
// the last has been answered, so answers do not pile up for a trainer that has stopped reading.
class Trainers {
 public:
  explicit Trainers(Served& served);
  // Hangs up on all, and waits for the calls that are running.
  ~Trainers();

  void add(std::shared_ptr<Socket> socket);

 private:
  struct Connection {
    // The thread owns it, and so closes it as soon as the trainer has gone.
    std::weak_ptr<Socket> socket;
    std::jthread thread;
  };

  void converse(const Socket& socket);

  Served& served_;
  const size_t request_limit_;
  // The calls run on these few, since each thread that steps keeps a team of OpenMP's threads.
  c10::ThreadPool workers_;
  std::list<Connection> connections_;
};

}  // namespace scriptoptim::server
