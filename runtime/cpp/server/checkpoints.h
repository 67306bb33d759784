// Writes checkpoints on a thread of its own, from a copy in memory, so that steps do not wait for the disk.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <thread>

#include "job/health.h"
#include "server/snapshot.h"

namespace scriptoptim::server {

// There is one copy at a time. Requests that come while it is being written share the next.
class Checkpoints {
 public:
  // Keeps all changes to the artifact out for as long as its result lives.
  using Pause = std::function<std::unique_lock<std::shared_mutex>()>;

  Checkpoints(torch::jit::Module artifact, std::string path, Pause pause);
  // Finishes what has been requested.
  ~Checkpoints();

  // Call it in a pause. The result is ready once this state or a later one is on disk, or holds the failure,
  // which has then been noted on stderr.
  std::shared_future<void> request();

  // Why the last checkpoint failed. Empty if it did not.
  std::string error() const;

 private:
  struct Request {
    std::promise<void> promise;
    std::shared_future<void> outcome = promise.get_future().share();
    std::optional<torch::jit::Module> copy;
  };

  void work();
  std::string attempt(std::optional<Request>& request);

  const torch::jit::Module artifact_;
  const std::string path_;
  const Pause pause_;
  const Health health_;
  // It belongs to the writer while there is a request in hand, and else to whoever holds `mutex_`.
  Snapshots snapshots_;

  // Taken after a pause, never before.
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::optional<Request> copied_;
  std::optional<Request> due_;
  bool writing_ = false;
  bool stopping_ = false;
  std::string error_;
  std::thread writer_;
};

}  // namespace scriptoptim::server
