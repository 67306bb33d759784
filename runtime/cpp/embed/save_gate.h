#pragma once

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "embed/optimizer.h"

namespace scriptoptim {

// Lets in any number of calls, or one save. The engine's lock would not do: a job's forward pass writes
// buffers outside it, and a step of LBFGS takes it many times. Nor would a shared mutex: a closure makes
// calls within a call, which must get past a save that is waiting for the outer one.
class SaveGate {
 public:
  class Call {
   public:
    explicit Call(SaveGate& gate) : gate_(gate) {
      std::unique_lock lock(gate_.mutex_);
      gate_.changed_.wait(lock, [&] { return !gate_.saving_ || gate_.is_inside(); });
      gate_.callers_.push_back(std::this_thread::get_id());
    }
    Call(const Call&) = delete;
    ~Call() {
      const std::lock_guard lock(gate_.mutex_);
      gate_.callers_.erase(std::ranges::find(gate_.callers_, std::this_thread::get_id()));
      if (gate_.saving_) gate_.changed_.notify_all();
    }

   private:
    SaveGate& gate_;
  };

  class Save {
   public:
    explicit Save(SaveGate& gate) : gate_(gate) {
      std::unique_lock lock(gate_.mutex_);
      if (gate_.is_inside()) throw Error("cannot save from a closure, in the middle of a line search");
      gate_.changed_.wait(lock, [&] { return !gate_.saving_; });
      gate_.saving_ = true;
      gate_.changed_.wait(lock, [&] { return gate_.callers_.empty(); });
    }
    Save(const Save&) = delete;
    ~Save() {
      const std::lock_guard lock(gate_.mutex_);
      gate_.saving_ = false;
      gate_.changed_.notify_all();
    }

   private:
    SaveGate& gate_;
  };

 private:
  bool is_inside() const { return std::ranges::count(callers_, std::this_thread::get_id()) > 0; }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread::id> callers_;
  bool saving_ = false;
};

}  // namespace scriptoptim
