#include "server/checkpoints.h"

#include <ATen/Parallel.h>

#include "common/output.h"
#include "embed/archive.h"
#include "embed/engine.h"
#include "embed/message.h"

namespace scriptoptim::server {
namespace {

// More new memory than this is not allocated while steps wait.
constexpr size_t kQuicklyAllocated = 4 << 20;

size_t total_bytes(const std::vector<Snapshots::Wanted>& buffers) {
  size_t total = 0;
  for (const Snapshots::Wanted& buffer : buffers) total += buffer.bytes;
  return total;
}

}  // namespace

Checkpoints::Checkpoints(torch::jit::Module artifact, std::string path, Pause pause)
    : artifact_(std::move(artifact)),
      path_(std::move(path)),
      pause_(std::move(pause)),
      health_(artifact_),
      writer_(&Checkpoints::work, this) {}

Checkpoints::~Checkpoints() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  writer_.join();
}

std::shared_future<void> Checkpoints::request() {
  const std::lock_guard lock(mutex_);
  if (due_) return due_->outcome;
  Request request;
  const std::shared_future<void> outcome = request.outcome;
  try {
    if (!writing_ && !copied_ && total_bytes(snapshots_.missing(artifact_)) <= kQuicklyAllocated)
      request.copy = snapshots_.take(artifact_);
  } catch (const std::exception&) {
    // Not the caller's error, whose step has happened. The writer tries again, and reports it.
  }
  (request.copy ? copied_ : due_) = std::move(request);
  wake_.notify_one();
  return outcome;
}

std::string Checkpoints::error() const {
  const std::lock_guard lock(mutex_);
  return error_;
}

void Checkpoints::work() {
  at::init_num_threads();
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [&] { return copied_ || due_ || stopping_; });
    if (!copied_ && !due_) return;
    writing_ = true;
    std::optional<Request> request = std::exchange(copied_, std::nullopt);
    lock.unlock();
    const std::string failure = attempt(request);
    lock.lock();
    // First, so that whoever has waited finds the writer idle and the error told.
    error_ = failure;
    writing_ = false;
    if (failure.empty()) {
      request->promise.set_value();
    } else {
      request->promise.set_exception(std::make_exception_ptr(std::runtime_error(failure)));
    }
  }
}

// Writes `request` or, if there is none, makes the due one that and writes it. Returns why it failed, if it
// did.
std::string Checkpoints::attempt(std::optional<Request>& request) {
  const auto take_due = [&] {
    const std::lock_guard lock(mutex_);
    request = std::exchange(due_, std::nullopt);
  };
  std::string when;
  try {
    if (!request) {
      auto paused = pause_();
      if (const auto missing = snapshots_.missing(artifact_); total_bytes(missing) > kQuicklyAllocated) {
        paused.unlock();
        snapshots_.reserve(missing);
        paused = pause_();
      }
      take_due();
      request->copy = snapshots_.take(artifact_);
    }
    when = c10::str(" at step ", Engine(*request->copy).steps());
    try {
      health_.check(*request->copy);
    } catch (const std::runtime_error& fault) {
      throw std::runtime_error(c10::str(fault.what(), ", so ", path_, " stays as it was"));
    }
    write_archive(*request->copy, path_);
    return "";
  } catch (const std::exception& error) {
    if (!request) take_due();
    note("no checkpoint" + when + ": " + message_of(error));
    return message_of(error);
  }
}

}  // namespace scriptoptim::server
