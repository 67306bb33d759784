// Finds the stretches of memory that overlap another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace scriptoptim::native {

struct Span {
  Span(const void* start, std::size_t bytes, std::size_t owner)
      : begin(reinterpret_cast<std::uintptr_t>(start)), end(begin + bytes), owner(owner) {}

  std::uintptr_t begin, end;
  std::size_t owner;
};

// Their owners, some of them more than once.
inline std::vector<std::int64_t> overlapping(std::vector<Span> spans) {
  std::sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) { return a.begin < b.begin; });
  std::vector<std::int64_t> owners;
  Span furthest(nullptr, 0, 0);
  for (const Span& span : spans) {
    if (span.begin < furthest.end)
      owners.insert(owners.end(), {std::int64_t(span.owner), std::int64_t(furthest.owner)});
    if (span.end > furthest.end) furthest = span;
  }
  return owners;
}

}  // namespace scriptoptim::native
