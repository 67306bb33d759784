// Runs an elementwise kernel over proved tensors, whose elements torch's threads share as one range.
#pragma once

#include <numeric>
#include <vector>

#include "native/batches.h"
#include "native/cpu/job.h"
#include "native/cpu/parallel.h"
#include "native/cpu/rows.h"

namespace scriptoptim::native::cpu {

class Runner {
 public:
  explicit Runner(const Kernel& kernel) : kernel_(kernel) {}

  void clear() {
    items_.clear();
    ends_.clear();
  }

  void add(const Item& item, Index count) {
    items_.push_back(&item);
    ends_.push_back(total() + count);
  }

  double sum_of_squares() const {
    // Fixed shares, so that the sum does not depend on the number of threads.
    constexpr std::int64_t kShare = 65536;
    std::vector<double> sums((total() + kShare - 1) / kShare);
    parallel_for(sums.size(), 1, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t share = first; share < last; ++share) {
        for_runs(ends_, share * kShare, std::min(total(), (share + 1) * kShare),
                 [&](auto run, auto begin, auto end) {
                   const Streams& streams = items_[run]->streams;
                   sums[share] +=
                       kernel_.sum_of_squares(streams.data[kGrad], streams.format[kGrad], begin, end);
                 });
      }
    });
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

  void update(const Batches& batches) const {
    parallel_for(total(), kGrain, [&](std::int64_t from, std::int64_t to) {
      for_runs(ends_, from, to, [&](auto run, auto begin, auto end) {
        const Streams& streams = items_[run]->streams;
        kernel_.update(batches.of(*items_[run]).coefficients, streams, block_start(streams, begin),
                       block_start(streams, end));
      });
    });
  }

 private:
  std::int64_t total() const { return ends_.empty() ? 0 : ends_.back(); }

  const Kernel& kernel_;
  std::vector<const Item*> items_;
  std::vector<std::int64_t> ends_;
};

}  // namespace scriptoptim::native::cpu
