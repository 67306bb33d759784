// Launches a plan's kernels. Nothing here waits for a device, but `settle`.
#pragma once

#include <cstring>
#include <span>

#include "native/accelerator.h"
#include "native/cuda/launcher.h"
#include "native/cuda/plan.h"
#include "native/cuda/staged.h"

namespace scriptoptim::native::cuda {

class Runner final : public Accelerator {
 public:
  Runner(const std::string& folder, Gpu policy, const Proof& proof)
      : Accelerator(proof), plan_(folder, policy, proof), kernel_(proof.kernel), staged_(proof) {}

  bool capturing() override { return plan_.capturing(); }

  void plan(Gradients grads, std::vector<std::size_t>& safe, std::vector<std::int64_t>& rest,
            bool counts_on_device, const Rank* measure) override {
    plan_.make(grads, safe, rest, counts_on_device, measure);
  }

  void leave(std::size_t index) override {
    std::erase_if(plan_.tasks, [index](const Task& task) { return task.index == index; });
  }

  void add_totals(const Batches& batches, std::vector<double>& totals) override {
    plan_.order(true);
    staged_.reserve(plan_.tasks, &batches);
    staged_.run(plan_.tasks, [&](const Task& task) { return start_of(task, batches, nullptr); }, nullptr);
    staged_.add_totals(plan_.tasks, totals);
    clear();
  }

  void update(const Batches& batches) override {
    reserve(&batches);
    launch(&batches, nullptr, nullptr);
  }

  bool can_step_alone(std::size_t count, const Request& request) override {
    const Task& first = plan_.tasks.front();
    const auto fits = [&](const Task& task) {
      const Group& group = proof_.store.groups[proof_.store.slots[task.index].group];
      return task.device == first.device && group.complete;
    };
    if (plan_.tasks.size() != count || !std::all_of(plan_.tasks.begin(), plan_.tasks.end(), fits))
      return false;
    const c10::Device device = proof_.param(first.index).device();
    const auto readable = [&](const at::Tensor& number, bool may_be_double) {
      if (!number.defined()) return true;
      const bool typed =
          number.scalar_type() == c10::kFloat || (may_be_double && number.scalar_type() == c10::kDouble);
      return typed && number.numel() == 1 && number.device() == device &&
             plain_data(*number.unsafeGetTensorImpl(), false);
    };
    if (!readable(request.scale, true) || !readable(request.found_inf, false)) return false;
    if (request.counts_on_device) {
      if (kernel_.reach == Reach::kBatch) return false;  // Its batches follow from the counts.
      const at::Tensor& table = proof_.store.scalars;
      if (table.device() != device || table.size(1) > kMaxScalars ||
          count_names(kernel_.options) > kMaxOptions)
        return false;
      for (const at::Tensor& rate : request.rates) {
        if (!readable(rate, true)) return false;
      }
    }
    if (!ledger_.defined() || ledger_.device() != device) {
      if (Queue(*first.device).capturing()) return false;  // Every replay would zero it.
      unsettled_ = settle();
      ledger_ = proof_.param(first.index).new_zeros({sizeof(Ledger) / sizeof(double)}, c10::kDouble);
      seen_ = {};
    }
    return (measuring_ = plan_.measuring()) != nullptr;
  }

  void step_alone(const Request& request, const Batches& batches) override {
    const bool measures = request.max_grad_norm || request.skip_nonfinite;
    Index partials = 0;
    for (const Task& task : plan_.tasks)
      partials += measures * divided_up(proof_.items[task.index].count, kNormChunk);
    // From torch's allocator, which keeps it for this stream's work, or for the graph that is being captured.
    const Index coefficients = request.counts_on_device && kernel_.update ? proof_.items.size() : 0;
    const std::int64_t bytes = coefficients * sizeof(Coefficients) + partials * sizeof(double);
    const at::Tensor scratch = ledger_.new_empty({bytes / 8});
    auto* ledger = static_cast<Ledger*>(ledger_.mutable_data_ptr());
    Verdict* verdict = &ledger->verdict;
    auto* prepared = static_cast<Coefficients*>(scratch.mutable_data_ptr());
    auto* sums = reinterpret_cast<double*>(prepared + coefficients);
    reserve(request.counts_on_device ? nullptr : &batches);

    const Queue queue(*plan_.tasks.front().device);
    if (measures) square(queue, sums, request.skip_nonfinite);
    const Judge judge{sums,
                      partials,
                      request.max_grad_norm.value_or(-1),
                      request.skip_nonfinite,
                      request.grad_scale,
                      address<char>(request.scale),
                      request.scale.defined() ? format_of(request.scale.scalar_type()) : Format::kAbsent,
                      address<float>(request.found_inf),
                      verdict,
                      request.tallied ? &ledger->tally : nullptr};
    queue.launch(measuring_->judge, 1, &judge);
    if (!request.counts_on_device) return launch(&batches, nullptr, verdict);
    if (!kernel_.update) {
      staged_.run(plan_.tasks, [&](const Task& task) { return start_of(task, request, verdict); }, verdict);
      return clear();
    }
    prepare(queue, request, prepared, verdict);
    launch(nullptr, prepared, verdict);
  }

  Tally settle() override {
    Tally news = std::exchange(unsettled_, {});
    if (!ledger_.defined()) return news;
    const Tally before = seen_;
    seen_ = static_cast<const Ledger*>(ledger_.cpu().const_data_ptr())->tally;
    news.applied += seen_.applied - before.applied;
    news.skipped += seen_.skipped - before.skipped;
    news.last_skipped = seen_.last_skipped;
    return news;
  }

  at::Tensor norm() const override {
    return ledger_.select(0, offsetof(Ledger, verdict.norm) / sizeof(double));
  }

 private:
  // What the steps leave on their device. It stays in one place, since a graph holds its address.
  struct Ledger {
    Verdict verdict;
    Tally tally;
  };

  template <class T>
  static const T* address(const at::Tensor& tensor) {
    return tensor.defined() ? static_cast<const T*>(tensor.const_data_ptr()) : nullptr;
  }

  // Takes the memory that `launch` needs. `batches` is null if the device keeps the counts.
  void reserve(const Batches* batches) {
    plan_.order(batches != nullptr);
    if (!kernel_.update) staged_.reserve(plan_.tasks, batches);
  }

  // With `batches`, the host has prepared the coefficients; without, `prepared` has them.
  void launch(const Batches* batches, const Coefficients* prepared, const Verdict* verdict) {
    if (!kernel_.update) {
      staged_.run(plan_.tasks, [&](const Task& task) { return start_of(task, *batches, verdict); }, verdict);
      return clear();
    }
    for_alike(plan_.tasks, std::mem_fn(&Task::module), [&](std::span<const Task> tasks) {
      const Queue queue(*tasks.front().device);
      Launcher<Update> launcher(queue, tasks.front().module->update);
      launcher.launch.prepared = prepared;
      launcher.launch.verdict = verdict;
      launcher.launch.first_position = proof_.store.first_position;
      const Batch* current = nullptr;
      for (const Task& task : tasks) {
        const Item& item = proof_.items[task.index];
        if (item.sparse) {
          update_rows(queue, task, batches->of(item).coefficients);
          continue;
        }
        if (batches && current != &batches->of(item)) {
          launcher.flush();
          launcher.launch.coefficients = (current = &batches->of(item))->coefficients;
        }
        const Pointers pointers(item.streams, item.present);
        if (const Index width = code_width(item.streams, item.count)) {
          launcher.add(task.index, blocks_for(item.count, width, kBlock, kChunk), item.count, width,
                       pointers);
        } else {
          launcher.add(task.index, divided_up(item.count, kChunk), item.count, pointers);
        }
      }
      launcher.flush();
    });
    clear();
  }

  void update_rows(const Queue& queue, const Task& task, const Coefficients& coefficients) const {
    const Index count = count_reals(*task.values.unsafeGetTensorImpl(), format_of(task.values.scalar_type()));
    const Streams& streams = proof_.items[task.index].streams;
    Rows rows{coefficients,
              {},
              streams.compact ? *streams.compact : Compact{},
              address<Index>(task.rows),
              count,
              count / task.rows.numel()};
    std::copy_n(streams.data, kMaxStreams, rows.data);
    rows.data[kGrad] = const_cast<char*>(address<char>(task.values));
    const int unit = rows.compact.width > 0 ? kBlock : 1;
    queue.launch(task.module->update, blocks_for(count, rows.width, unit, unit * kThreads), &rows);
  }

  void clear() {
    plan_.tasks.clear();
    staged_.clear();
  }

  void square(const Queue& queue, double* partials, bool poison) const {
    Launcher<Square> launcher(queue, measuring_->square);
    launcher.launch.partials = partials;
    launcher.launch.poison = poison;
    // In the parameters' order, so that the sum does not depend on where the modules lie in memory.
    std::vector<std::size_t> indices;
    for (const Task& task : plan_.tasks) indices.push_back(task.index);
    std::sort(indices.begin(), indices.end());
    for (const std::size_t index : indices) {
      const Item& item = proof_.items[index];
      launcher.add(unsigned(item.streams.format[kGrad]), divided_up(item.count, kNormChunk), item.count,
                   Pointers(item.streams, 1 << kGrad));
    }
    launcher.flush();
  }

  Start start_of(const Task& task, const Batches& batches, const Verdict* verdict) const {
    const Given& given = batches.of(proof_.items[task.index]).given;
    Start start{};
    std::copy_n(given.options, count_names(kernel_.options), start.options);
    std::copy_n(given.scalars, kMaxScalars, start.scalars);
    start.step = given.step;
    start.grad_factor = given.grad_factor;
    start.verdict = verdict;
    return start;
  }

  // With the counts on the device.
  Start start_of(const Task& task, const Request& request, const Verdict* verdict) const {
    const StoreView& store = proof_.store;
    const std::int64_t group = store.slots[task.index].group;
    Start start{};
    std::copy(store.groups[group].options.begin(), store.groups[group].options.end(), start.options);
    while (kernel_.options[start.rate_option] && std::strcmp(kernel_.options[start.rate_option], "lr") != 0)
      ++start.rate_option;
    const at::Tensor& rate = request.rates[group];
    start.rate = kernel_.options[start.rate_option] ? address<char>(rate) : nullptr;
    start.rate_format = rate.defined() ? format_of(rate.scalar_type()) : Format::kAbsent;
    start.grad_factor = store.groups[group].maximize ? -1 : 1;
    start.table = store.scalars.mutable_data_ptr<double>();
    start.width = store.scalars.size(1);
    std::copy(store.columns.begin(), store.columns.end(), start.columns);
    start.verdict = verdict;
    return start;
  }

  void prepare(const Queue& queue, const Request& request, Coefficients* prepared,
               const Verdict* verdict) const {
    const auto group = [&](const Task& task) { return proof_.store.slots[task.index].group; };
    for_alike(plan_.tasks, group, [&](std::span<const Task> tasks) {
      Prepare arguments{start_of(tasks.front(), request, verdict), prepared, nullptr, true, 0, {}};
      launch_prepare(queue, measuring_->prepare, arguments, tasks, std::mem_fn(&Task::index));
    });
  }

  Plan plan_;
  const Kernel& kernel_;
  Staged staged_;
  const Module* measuring_ = nullptr;
  at::Tensor ledger_;
  Tally seen_{}, unsettled_{};
};

}  // namespace scriptoptim::native::cuda
