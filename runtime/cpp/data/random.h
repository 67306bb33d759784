// A run's randomness is a function of the seed and the step. With no state to save, a resumed run is exact.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace scriptoptim {

// A hash of two numbers, through the finaliser of SplitMix64.
constexpr uint64_t mix(uint64_t key, uint64_t value) {
  uint64_t bits = key + 0x9e3779b97f4a7c15 * (value + 1);
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// The row at `position` in the permutation of `rows` rows that `key` picks.
//
// A Feistel network permutes the next power of four, and is applied until it lands on a row. So no
// table of the rows is needed, which for narrow data would be larger than the data.
constexpr int64_t shuffled(int64_t position, int64_t rows, uint64_t key) {
  // Halves of one or two bits would reach some permutations far more often than others.
  const int half = std::max(3, static_cast<int>(std::bit_width(static_cast<uint64_t>(rows - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  uint64_t value = position;
  do {
    for (uint64_t round = 0; round < 8; ++round) {
      const uint64_t low = value & mask;
      value = low << half | ((value >> half ^ mix(key, low << 3 | round)) & mask);
    }
  } while (value >= static_cast<uint64_t>(rows));
  return static_cast<int64_t>(value);
}

}  // namespace scriptoptim
