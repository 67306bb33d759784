// Hands the memory of a gradient that in_backward has freed to the next one, while it is still in the cache.
// glibc would not: an aligned block that it has got back is just too small for another of that size, so the
// heap would grow by all the gradients, and every page of them would fault.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>

namespace scriptoptim::native {

// It stands before torch's allocator from its first use on. All memory is that one's.
class Recycler final : public c10::Allocator {
 public:
  // Never destroyed: tensors may be freed while the process exits.
  static Recycler& instance() {
    static Recycler* const recycler = new Recycler;
    return *recycler;
  }

  // Only blocks that are taken while it is on are recycled. Unless it `keeps` them, the idle ones are freed.
  void set(bool on, bool keeps) {
    const std::lock_guard lock(mutex_);
    is_on_ = on;
    if (!keeps) idle_.clear(), idle_bytes_ = 0;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (!is_on_ || bytes < kLeast || bytes > kMostIdle) return inner_->allocate(bytes);
    const std::lock_guard lock(mutex_);
    Block block{{}, bytes};
    const auto fits = [&](const Block& idle) { return idle.bytes == bytes; };
    if (const auto found = std::find_if(idle_.begin(), idle_.end(), fits); found != idle_.end()) {
      block = std::move(*found);
      idle_.erase(found);
      idle_bytes_ -= bytes;
    } else {
      block.memory = inner_->allocate(bytes);
    }
    void* const data = block.memory.get();
    lent_.emplace(data, std::move(block));
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    inner_->copy_data(to, from, bytes);
  }

 private:
  static constexpr std::size_t kLeast = 64 << 10, kMostIdle = 32 << 20;

  struct Block {
    c10::DataPtr memory;
    std::size_t bytes;
  };

  Recycler() : inner_(c10::GetCPUAllocator()) {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
    c10::SetCPUAllocator(this);
  }

  // torch's raw interface brings the inner allocator's own blocks here too.
  static void release(void* data) {
    Recycler& self = instance();
    const std::lock_guard lock(self.mutex_);
    auto lent = self.lent_.extract(data);
    if (!lent) return self.inner_->raw_deallocate(data);
    if (!self.is_on_) return;
    self.idle_bytes_ += lent.mapped().bytes;
    self.idle_.push_front(std::move(lent.mapped()));
    for (; self.idle_bytes_ > kMostIdle; self.idle_.pop_back()) self.idle_bytes_ -= self.idle_.back().bytes;
  }

  c10::Allocator* const inner_;
  std::atomic<bool> is_on_ = false;
  std::mutex mutex_;
  std::unordered_map<void*, Block> lent_;
  std::list<Block> idle_;  // The one that was freed last comes first.
  std::size_t idle_bytes_ = 0;
};

}  // namespace scriptoptim::native
