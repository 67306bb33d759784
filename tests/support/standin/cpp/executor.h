// Runs a translated kernel, and checks its accesses and barriers. Blocks and threads run last to first, since
// code that counts on an order mostly counts on the other.
#pragma once

#include <cstring>
#include <unordered_map>
#include <vector>

#include "device.h"
extern "C" {
#include "thread.h"
}

namespace standin {

// Faults are thrown as std::runtime_error.
class Launch {
 public:
  Launch(const Kernel& kernel, int device, int stream, unsigned threads, const void* argument)
      : kernel_(kernel),
        device_(device),
        stream_(stream),
        threads_(threads),
        registers_(threads * lines(kernel.register_bytes)),
        locals_(threads * lines(kernel.local_bytes)),
        shared_(lines(kernel.shared_bytes)),
        argument_(lines(kernel.argument_bytes)),
        block_runs_(threads * kernel.basic_blocks) {
    std::memcpy(argument_.data(), argument, kernel.argument_bytes);
  }

  void run(unsigned blocks) {
    running = this;
    for (unsigned block = blocks; block-- > 0;) run_block(block);
  }

  void* access(u64 address, int size, bool writes, Space space) {
    if (address % size != 0) fault("a misaligned access");
    if (address & CONSTANT_BIT) return reinterpret_cast<void*>(address & ~CONSTANT_BIT);
    if (space == SHARED) address = u64(thread_->shared) + u32(address);
    const auto within = [&](const char* start, int bytes) {
      return address >= u64(start) && address + size <= u64(start) + bytes;
    };
    if (address & kDeviceBit) {
      check_global(address &= ~kDeviceBit, size, writes);
    } else if (space == GLOBAL) {
      fault("a host's pointer");
    } else if (within(thread_->shared, kernel_.shared_bytes)) {
      if (switches.checking_races) check_race(shared_history_, address, size, writes);
    } else if (!within(thread_->local, kernel_.local_bytes) &&
               (writes || !within(thread_->argument, kernel_.argument_bytes))) {
      fault("a stray pointer");
    }
    return reinterpret_cast<void*>(address);
  }

  static inline Launch* running;

 private:
  struct alignas(16) Line {
    char bytes[16];
  };

  // An epoch is the time between two barriers of one block. Only a later epoch of the same block comes after.
  struct Use {
    long block = -1, thread = -1, epoch = -1;
  };
  struct Byte {
    Use write, read, read_by_another;
  };
  using History = std::unordered_map<u64, Byte>;

  static std::size_t lines(int bytes) { return (bytes + sizeof(Line) - 1) / sizeof(Line); }

  void run_block(unsigned block) {
    shared_history_.clear();
    std::ranges::fill(block_runs_, 0);
    for (unsigned t = 0; t < threads_.size(); ++t) {
      threads_[t] = {t,
                     block,
                     reinterpret_cast<char*>(argument_.data()),
                     reinterpret_cast<char*>(shared_.data()),
                     reinterpret_cast<char*>(locals_.data() + t * lines(kernel_.local_bytes)),
                     0,
                     block_runs_.data() + t * kernel_.basic_blocks};
    }
    for (epoch_ = 0; threads_.back().barrier != FINISHED; ++epoch_) {
      for (unsigned t = threads_.size(); t-- > 0;) {
        thread_ = &threads_[t];
        thread_->barrier = kernel_.run(thread_, registers_.data() + t * lines(kernel_.register_bytes));
        if (thread_->barrier != threads_.back().barrier) fault("a barrier that not all threads reach");
      }
    }
    count_instructions();
  }

  // A warp runs a basic block as often as its busiest thread does.
  void count_instructions() const {
    constexpr unsigned kWarp = 32;
    std::vector<u32> most(kernel_.basic_blocks);
    for (unsigned first = 0; first < threads_.size(); first += kWarp) {
      std::ranges::fill(most, 0);
      for (unsigned t = first; t < first + kWarp; ++t) {
        for (std::size_t b = 0; b < most.size(); ++b) most[b] = std::max(most[b], threads_[t].block_runs[b]);
      }
      for (std::size_t b = 0; b < most.size(); ++b)
        counts.native_instructions += long(kWarp) * most[b] * kernel_.costs[b];
    }
  }

  void check_global(u64 address, int size, bool writes) {
    Allocation* found = find_allocation(reinterpret_cast<void*>(address));
    if (!found || address + size > found->end) fault("an access out of bounds");
    if (found->device != device_) fault("an access to another device");
    found->use(stream_, writes);
    counts.bytes += size;
    if (switches.checking_races) check_race(global_history_, address, size, writes);
  }

  void check_race(History& history, u64 address, int size, bool writes) const {
    const Use now{thread_->block, thread_->thread, epoch_};
    const auto races = [&](const Use& use) {
      return use.block >= 0 &&
             (use.block != now.block || (use.thread != now.thread && use.epoch == now.epoch));
    };
    for (int i = 0; i < size; ++i) {
      Byte& byte = history[address + i];
      if (races(byte.write) || (writes && (races(byte.read) || races(byte.read_by_another)))) fault("a race");
      if (!writes && &history == &shared_history_ && byte.write.block < 0)
        fault("a read of unwritten shared memory");
      // One read from another block is enough to race with any write of this one.
      if (!writes && races(byte.read) &&
          (byte.read_by_another.block < 0 || byte.read_by_another.block == now.block))
        byte.read_by_another = byte.read;
      (writes ? byte.write : byte.read) = now;
    }
  }

  [[noreturn]] void fault(const std::string& what) const {
    throw std::runtime_error(what + " in " + kernel_.name + ", block " + std::to_string(thread_->block) +
                             ", thread " + std::to_string(thread_->thread));
  }

  const Kernel& kernel_;
  const int device_, stream_;
  std::vector<Thread> threads_;
  std::vector<Line> registers_, locals_, shared_, argument_;
  std::vector<u32> block_runs_;
  History global_history_, shared_history_;
  Thread* thread_ = nullptr;
  long epoch_ = 0;
};

extern "C" void* standin_access(u64 address, int size, int writes, Space space) {
  return Launch::running->access(address, size, writes, space);
}

}  // namespace standin
