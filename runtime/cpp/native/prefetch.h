// Asks for memory before it is needed.
#pragma once

#include "native/abi.h"

namespace scriptoptim::native {

constexpr Index kCacheLine = 64;

// Any address will do: a prefetch never faults.
inline __attribute__((always_inline)) void prefetch(const void* start, Index bytes) {
  for (Index at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + at);
  }
  asm volatile("");  // GCC takes a function that only prefetches for one that does nothing, and deletes it.
}

}  // namespace scriptoptim::native
