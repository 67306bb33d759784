#include "server/buffer_pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <mutex>

namespace scriptoptim::server {
namespace {

class BufferPool final : public c10::Allocator {
 public:
  // Never destroyed: tensors may be freed while the process exits.
  static BufferPool& instance() {
    static BufferPool* const pool = new BufferPool;
    return *pool;
  }

  void set_limit(size_t idle_bytes) { limit_ = idle_bytes; }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, release, c10::kCPU};
    const Block block = bytes < kTooLarge ? take(bytes + sizeof(Block) + c10::gAlignment) : Block{};
    TORCH_CHECK_WITH(OutOfMemoryError, block.start, "the server cannot allocate ", bytes, " bytes");
    // The block is noted just before the data, as torch's raw interface gives the deleter nothing else.
    char* data = block.start + sizeof(Block);
    data += -reinterpret_cast<std::uintptr_t>(data) % c10::gAlignment;
    reinterpret_cast<Block*>(data)[-1] = block;
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  // Less than this comes from malloc, which reuses unaligned blocks well.
  static constexpr size_t kLeastMapped = 128 << 10;
  static constexpr size_t kTooLarge = size_t{1} << 60;

  struct Block {
    char* start = nullptr;
    size_t size = 0;
  };

  static void release(void* data) {
    if (data) instance().give_back(static_cast<Block*>(data)[-1]);
  }

  Block take(size_t size) {
    if (size < kLeastMapped) return {static_cast<char*>(std::malloc(size)), size};
    // Eight sizes to a doubling, so that sparse gradients, whose sizes vary, find a block too.
    const size_t grain = std::bit_floor(size) / 8;
    size = (size + grain - 1) / grain * grain;
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = std::ranges::find(idle_, size, &Block::size); found != idle_.end()) {
        const Block block = *found;
        idle_.erase(found);
        idle_bytes_ -= size;
        return block;
      }
    }
    void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return {start == MAP_FAILED ? nullptr : static_cast<char*>(start), size};
  }

  void give_back(Block block) {
    if (block.size < kLeastMapped) return std::free(block.start);
    const std::lock_guard lock(mutex_);
    idle_.push_front(block);
    idle_bytes_ += block.size;
    for (; idle_bytes_ > limit_; idle_.pop_back()) {
      idle_bytes_ -= idle_.back().size;
      ::munmap(idle_.back().start, idle_.back().size);
    }
  }

  std::mutex mutex_;
  // The one that was freed last comes first.
  std::deque<Block> idle_;
  size_t idle_bytes_ = 0;
  size_t limit_ = 0;
};

}  // namespace

void pool_buffers(size_t idle_bytes) {
  BufferPool::instance().set_limit(idle_bytes);
  c10::SetCPUAllocator(&BufferPool::instance(), /*priority=*/1);
}

}  // namespace scriptoptim::server
