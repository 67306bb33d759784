// Launches a rule with reductions: each stage over all tensors, with no word to the host between them.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "native/batches.h"
#include "native/cuda/launcher.h"
#include "native/cuda/plan.h"

namespace scriptoptim::native::cuda {

class Staged {
 public:
  using Tasks = std::span<const Task>;
  using StartOf = std::function<Start(const Task&)>;

  explicit Staged(const Proof& proof) : proof_(proof) {}

  // From torch's allocator, which keeps the memory for this stream's work, or for the graph being captured.
  void reserve(Tasks all, const Batches* batches) {
    clear();
    if (all.empty()) return;
    sites_.resize(proof_.items.size());
    numbers_.resize(proof_.items.size());
    has_batches_ = batches != nullptr;
    for_alike(all, std::mem_fn(&Task::device), [&](Tasks tasks) {
      std::vector<Index> ends{divided_up(tasks.size() * sizeof(Record), 16) * 16};
      std::vector<std::size_t> indices;
      for (const Task& task : tasks) {
        sites_[task.index] = site_of(task);
        ends.push_back(ends.back() + bytes_for(task));
        indices.push_back(task.index);
      }
      std::sort(indices.begin(), indices.end());
      OnDevice& here = devices_.emplace_back();
      here.memory = proof_.param(indices.front()).new_empty({ends.back() / 8}, c10::kDouble);
      char* memory = static_cast<char*>(here.memory.mutable_data_ptr());
      for (std::size_t k = 0; k < tasks.size(); ++k) sites_[tasks[k].index].arrays = memory + ends[k];
      here.records = reinterpret_cast<Record*>(memory);
      int next = 0;
      const bool gathers = tasks.front().form->gather_count > 0;
      for (const auto& cohort : gathers ? batches->cohorts(proof_, indices) : std::vector(1, indices)) {
        here.cohorts.push_back({here.records + next, Index(cohort.size()), {}});
        for (const std::size_t index : cohort) numbers_[index] = next++;
      }
    });
  }

  void run(Tasks all, const StartOf& start_of, const Verdict* verdict) const {
    auto here = devices_.begin();
    for_alike(all, std::mem_fn(&Task::device), [&](Tasks tasks) {
      const Queue queue(*tasks.front().device);
      int stages = 0;
      for (const Task& task : tasks) stages = std::max(stages, task.form->stages);
      for (int stage = 0; stage < stages; ++stage) {
        for_alike(tasks, std::mem_fn(&Task::module), [&](Tasks alike) {
          const Form& form = *alike.front().form;
          if (stage == 0) enter(queue, alike, here->records);
          if (stage < form.stages) prepare(queue, alike, here->records, stage + 1 == form.stages, start_of);
          for (int pass = 0; pass < form.pass_count; ++pass) {
            if (form.passes[pass].stage == stage) walk(queue, alike, {pass, 0, here->records, verdict, {}});
          }
        });
        const Form& form = *tasks.front().form;
        for (const Gather& gather : std::span(form.gathers, form.gather_count)) {
          if (gather.stage != stage) continue;
          for (Cohort cohort : here->cohorts) {
            cohort.gather = gather;
            queue.launch(tasks.front().module->gather, 1, &cohort);
          }
        }
      }
      ++here;
    });
  }

  // Waits for the devices.
  void add_totals(Tasks all, std::vector<double>& totals) const {
    for (const OnDevice& here : devices_) {
      const Index count = here.cohorts.front().count;
      const at::Tensor fetched = here.memory.narrow(0, 0, count * sizeof(Record) / 8).cpu();
      for (const Record& record : std::span(static_cast<const Record*>(fetched.const_data_ptr()), count)) {
        for (std::size_t k = 0; k < totals.size(); ++k)
          totals[k] += record.facts[all.front().form->first_total + k];
      }
    }
  }

  void clear() { devices_.clear(); }

 private:
  struct OnDevice {
    at::Tensor memory;  // Each tensor's Record, and then its arrays and partial results.
    Record* records;
    std::vector<Cohort> cohorts;
  };

  Site site_of(const Task& task) const {
    const Item& item = proof_.items[task.index];
    const Index row_count = item.sparse ? task.rows.numel() : 0;
    const auto* rows = item.sparse ? static_cast<const Index*>(task.rows.const_data_ptr()) : nullptr;
    const Extents extents = proof_.extents(task.index, row_count);
    return {extents,
            Index(task.index),
            proof_.store.first_position,
            code_width(item.streams, item.count),
            rows,
            row_count,
            nullptr};
  }

  bool has_codes(const Task& task, const Pass& pass) const {
    const Item& item = proof_.items[task.index];
    const unsigned streams = item.streams.compact ? (pass.read | pass.written) & item.present : 0;
    for (int s = 0; streams >> s; ++s) {
      if (streams >> s & 1 && is_coded(item.streams.format[s])) return true;
    }
    return false;
  }

  Index blocks_of(const Task& task, const Pass& pass) const {
    const Site& site = sites_[task.index];
    const Index count = site.extents.count(pass.axes);
    const bool coded = has_codes(task, pass);
    return blocks_for(count, site.width(count, pass.read | pass.written, coded), pass_width(coded),
                      kPassChunk);
  }

  Folding folding_of(const Task& task, const Pass& pass, const Operand& output) const {
    return {sites_[task.index].extents, pass.axes, output.axes, Folding::unit(has_codes(task, pass))};
  }

  Index bytes_for(const Task& task) const {
    const Form& form = *task.form;
    const Extents& extents = sites_[task.index].extents;
    Index partials = 0;
    for (const Pass& pass : std::span(form.passes, form.pass_count)) {
      for (const Operand& output : std::span(pass.operands + pass.inputs, pass.outputs)) {
        if (output.fold == Fold::kNone) continue;
        const Index parts = output.axes ? folding_of(task, pass, output).parts : 0;
        partials = std::max(partials, !output.axes ? (pass.inputs + pass.outputs) * blocks_of(task, pass)
                                      : parts > 1  ? extents.count(output.axes) * parts
                                                   : 0);
      }
    }
    const bool doubles = proof_.items[task.index].streams.format[kParam] == Format::kDouble;
    return extents.offset(form.array_axes, form.array_count, doubles ? 8 : 4) + divided_up(partials, 2) * 16;
  }

  void enter(const Queue& queue, Tasks tasks, Record* records) const {
    const Form& form = *tasks.front().form;
    Launcher<Enter> launcher(queue, tasks.front().module->enter);
    launcher.launch.records = records;
    launcher.launch.array_count = form.array_count;
    std::copy_n(form.array_axes, kMaxArrays, launcher.launch.array_axes);
    for (const Task& task : tasks) {
      const Item& item = proof_.items[task.index];
      Streams streams = item.streams;
      if (item.sparse)
        streams.data[kGrad] = static_cast<char*>(const_cast<void*>(task.values.const_data_ptr()));
      launcher.add(numbers_[task.index], 1, sites_[task.index], Pointers(streams, item.present));
    }
    launcher.flush();
  }

  void prepare(const Queue& queue, Tasks alike, Record* records, bool last, const StartOf& start_of) const {
    const auto same_start = [&](const Task& task) {
      return has_batches_ ? proof_.items[task.index].batch : proof_.store.slots[task.index].group;
    };
    for_alike(alike, same_start, [&](Tasks tasks) {
      Prepare launch{start_of(tasks.front()), nullptr, records, last, 0, {}};
      launch_prepare(queue, tasks.front().module->prepare, launch, tasks,
                     [&](const Task& task) { return numbers_[task.index]; });
    });
  }

  void walk(const Queue& queue, Tasks tasks, const Walk& common) const {
    const Pass& pass = tasks.front().form->passes[common.pass];
    const Module& module = *tasks.front().module;
    const auto launch = [&](void* function, int operand, auto blocks) {
      Launcher<Walk> launcher(queue, function);
      launcher.launch = common;
      launcher.launch.operand = operand;
      for (const Task& task : tasks) {
        if (const Index count = blocks(task)) launcher.add(numbers_[task.index], count);
      }
      launcher.flush();
    };
    const int end = pass.inputs + pass.outputs;
    bool walks = pass.written != 0;
    for (int k = pass.inputs; k < end; ++k) {
      const Operand& output = pass.operands[k];
      if (output.fold == Fold::kNone || !output.axes) {
        walks = true;
        continue;
      }
      launch(module.reduce, k, [&](const Task& task) {
        const Folding folding = folding_of(task, pass, output);
        return divided_up(Index(folding.lanes) * folding.parts, kThreads);
      });
      launch(module.finish, k, [&](const Task& task) {
        const Index size = sites_[task.index].extents.count(output.axes);
        return folding_of(task, pass, output).parts > 1 ? divided_up(size, kThreads) : 0;
      });
    }
    if (walks) launch(module.pass, 0, [&](const Task& task) { return blocks_of(task, pass); });
    for (int k = pass.inputs; k < end; ++k) {
      if (!pass.operands[k].axes) launch(module.total, k, [](const Task&) { return Index(1); });
    }
  }

  const Proof& proof_;
  // By parameter.
  std::vector<Site> sites_;
  std::vector<int> numbers_;  // Of its record.
  std::vector<OnDevice> devices_;
  bool has_batches_ = false;
};

}  // namespace scriptoptim::native::cuda
