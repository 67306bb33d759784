// Runs a rule with reductions over proved tensors. A small tensor goes through all its passes on one thread,
// and a large one on all of them, before the next: so a later pass finds it in the cache if it fits.
#pragma once

#include <functional>
#include <vector>

#include "native/cpu/job.h"

namespace scriptoptim::native::cpu {

class Staged {
 public:
  using Indices = std::vector<std::size_t>;

  Staged(const Proof& proof, Batches& batches) : proof_(proof), batches_(batches) {}

  // Passes over those with sparse gradients.
  void update(const Indices& indices) {
    if (proof_.kernel.reach == Reach::kBatch) {
      for (const Indices& cohort : batches_.cohorts(proof_, indices)) update_together(cohort);
      return;
    }
    for_each(indices, [&](std::size_t k, bool parallel) {
      Job job = job_for(indices[k]);
      job.run(parallel);
      if (job.form.late_scalars) batches_.commit_late(proof_.store, indices[k], job.scalars);
    });
  }

  void add_totals(const Indices& indices, std::vector<double>& totals) {
    std::vector<double> each(indices.size() * totals.size());
    for_each(indices, [&](std::size_t k, bool parallel) {
      Job job = job_for(indices[k]);
      job.run(parallel);
      std::copy_n(job.facts + job.form.first_total, totals.size(), each.data() + k * totals.size());
    });
    for (std::size_t i = 0; i < each.size(); ++i) totals[i % totals.size()] += each[i];
  }

 private:
  Job job_for(std::size_t index) const {
    const Item& item = proof_.items[index];
    const Batch& batch = batches_.of(item);
    return Job(proof_.kernel, *batch.form, batch.given, item.streams, proof_.extents(index));
  }

  // Calls body(k, parallel) for each place in `indices`.
  void for_each(const Indices& indices, const std::function<void(std::size_t, bool)>& body) const {
    constexpr Index kMostForOneThread = 65536, kCostOfATensor = 512;
    std::vector<std::size_t> small;
    std::vector<Index> starts{0};
    for (std::size_t k = 0; k < indices.size(); ++k) {
      const Item& item = proof_.items[indices[k]];
      if (item.sparse) continue;
      if (item.count > kMostForOneThread) {
        body(k, true);
        continue;
      }
      small.push_back(k);
      starts.push_back(starts.back() + item.count + kCostOfATensor);
    }
    parallel_for(starts.back(), kGrain, [&](std::int64_t from, std::int64_t to) {
      for (auto at = std::lower_bound(starts.begin(), starts.end(), from); *at < to; ++at)
        body(small[at - starts.begin()], false);
    });
  }

  void update_together(const Indices& cohort) {
    std::vector<Job> jobs;
    jobs.reserve(cohort.size());
    for (const std::size_t index : cohort) jobs.push_back(job_for(index));
    const Form& form = jobs.front().form;
    for (int stage = 0; stage < form.stages; ++stage) {
      for_each(cohort, [&](std::size_t k, bool parallel) { jobs[k].run_stage(stage, parallel); });
      for (const Gather* gather = form.gathers; gather != form.gathers + form.gather_count; ++gather) {
        if (gather->stage != stage) continue;
        double total = neutral(gather->fold);
        for (const Job& job : jobs) total = folded(gather->fold, total, job.facts[gather->place]);
        for (Job& job : jobs) job.facts[gather->place + 1] = total;
      }
    }
    for (std::size_t k = 0; form.late_scalars && k < jobs.size(); ++k)
      batches_.commit_late(proof_.store, cohort[k], jobs[k].scalars);
  }

  const Proof& proof_;
  Batches& batches_;
};

}  // namespace scriptoptim::native::cpu
