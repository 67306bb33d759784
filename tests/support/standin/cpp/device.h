// What all parts of the stand-in share: counts, switches, the devices' memory, and the order among streams.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace standin {

// Held by whatever runs on a device. Work is done when it is queued, so nothing is ever in flight.
inline std::recursive_mutex& mutex = *new std::recursive_mutex;

struct Counts {
  long launches, waits, bytes, native_launches, native_instructions, compilations, fuser_compilations;
};
inline Counts counts;

struct Switches {
  bool capturing, refusing_waits;
  bool checking_races;  // Slow.
  bool only_counting;   // The fuser's kernels, which an interpreter runs, are passed over.
  bool failing_to_compile, miscompiling, failing_to_launch;
};
inline Switches switches;

constexpr int kDevices = 2, kStreams = 8;
inline thread_local int current_device = 0, current_stream = 0;

// Set in every device pointer, so that the host faults if it reads one.
constexpr std::uintptr_t kDeviceBit = 1ULL << 62;
inline void* on_device(void* p) { return p ? reinterpret_cast<void*>(std::uintptr_t(p) | kDeviceBit) : p; }
inline void* on_host(const void* p) { return reinterpret_cast<void*>(std::uintptr_t(p) & ~kDeviceBit); }

// A vector clock: for each stream, how much of its work is known to have ended.
using Clock = std::array<long, kStreams>;
inline std::array<Clock, kStreams> clocks;

inline void wait_for(int waiter, int other) {
  for (int s = 0; s < kStreams; ++s) clocks[waiter][s] = std::max(clocks[waiter][s], clocks[other][s]);
}

// Whatever the host queues from now on comes after this stream's work.
inline void host_waits_for(int stream) {
  for (int s = 0; s < kStreams; ++s) wait_for(s, stream);
}

struct Allocation {
  void use(int stream, bool writes) {
    for (int other = 0; other < kStreams; ++other) {
      if (other != stream && (writes ? used : written)[other] > clocks[stream][other]) {
        throw std::runtime_error("streams " + std::to_string(other) + " and " + std::to_string(stream) +
                                 " use the same memory, with no order between them");
      }
    }
    used[stream] = ++clocks[stream][stream];
    if (writes) written[stream] = used[stream];
  }

  std::uintptr_t begin, end;
  int device;
  Clock used{}, written{};
};

// By the host's address of their start.
inline std::map<std::uintptr_t, Allocation>& allocations = *new std::map<std::uintptr_t, Allocation>;

inline Allocation* find_allocation(const void* pointer) {
  const auto address = std::uintptr_t(on_host(pointer));
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && address < (--after)->second.end ? &after->second : nullptr;
}

inline void add_allocation(void* start, std::size_t bytes, int device) {
  const std::lock_guard lock(mutex);
  allocations[std::uintptr_t(start)] = {std::uintptr_t(start), std::uintptr_t(start) + bytes, device};
}

inline void remove_allocation(void* start) {
  const std::lock_guard lock(mutex);
  allocations.erase(std::uintptr_t(start));
}

}  // namespace standin
