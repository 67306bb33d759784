// Asks for memory before it is needed.
#pragma once

#include <cstdint>

namespace scriptoptim::native {

constexpr std::int64_t kCacheLine = 64;

// Any address will do: a prefetch never faults.
inline __attribute__((always_inline)) void prefetch(const void* start, std::int64_t bytes) {
  for (std::int64_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + at);
  }
  asm volatile("");  // GCC takes a function that only prefetches for one that does nothing, and deletes it.
}

}  // namespace scriptoptim::native
