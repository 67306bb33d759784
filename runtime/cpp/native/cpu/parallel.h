// Shares work among torch's own threads.
#pragma once

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace scriptoptim::native::cpu {

// Fewer elements than this take less time than waking a thread does.
constexpr std::int64_t kGrain = 24576;

// at::parallel_for is inline OpenMP, which would tie the build to the runtime of torch's own compiler.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t grain, Body body) {
  if (count <= grain) return body(0, count);
  const auto call = [](std::int64_t begin, std::int64_t end, void* f) {
    (*static_cast<Body*>(f))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, count, grain, call, &body) == 0, "a thread of the native kernel failed");
}

// Treats runs of elements as one range, whose run `i` ends at `ends[i]`, and calls body(i, begin, end)
// for the part of each run that lies between `from` and `to`.
template <class Body>
void for_runs(const std::vector<std::int64_t>& ends, std::int64_t from, std::int64_t to, Body body) {
  for (std::size_t i = std::upper_bound(ends.begin(), ends.end(), from) - ends.begin(); from < to; ++i) {
    const std::int64_t start = i == 0 ? 0 : ends[i - 1], stop = std::min(to, ends[i]);
    body(i, from - start, stop - start);
    from = stop;
  }
}

}  // namespace scriptoptim::native::cpu
