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

  explicit Staged(const Proof& proof) : proof_(proof) {}

  // From torch's allocator, which keeps the memory for this stream's work, or for the graph being captured.
  void reserve(Tasks all, const Batches* batches) {
    clear();
    if (all.empty()) return;
    sites_.resize(proof_.items.size());
    has_batches_ = batches != nullptr;
    for_alike(all, std::mem_fn(&Task::device), [&](Tasks tasks) {
      std::vector<Index> ends{divided_up(tasks.size() * sizeof(Progress), 16) * 16};
      std::vector<std::size_t> indices;
      for (const Task& task : tasks) {
        const Index rows = task.rows.defined() ? task.rows.numel() : 0;
        sites_[task.index].extents = proof_.extents(task.index, rows);
        sites_[task.index].rows = rows ? static_cast<const Index*>(task.rows.const_data_ptr()) : nullptr;
        ends.push_back(ends.back() + bytes_for(task));
        indices.push_back(task.index);
      }
      std::sort(indices.begin(), indices.end());
      OnDevice& here = devices_.emplace_back();
      here.memory = proof_.param(indices.front()).new_empty({ends.back() / 8}, c10::kDouble);
      char* memory = static_cast<char*>(here.memory.mutable_data_ptr());
      for (std::size_t k = 0; k < tasks.size(); ++k) sites_[tasks[k].index].arrays = memory + ends[k];
      auto* next = reinterpret_cast<Progress*>(memory);
      const bool gathers = tasks.front().form->gather_count > 0;
      for (const auto& cohort : gathers ? batches->cohorts(proof_, indices) : std::vector(1, indices)) {
        here.cohorts.push_back({next, Index(cohort.size()), {}});
        for (const std::size_t index : cohort) sites_[index].progress = next++;
      }
    });
  }

  void run(Tasks all, const std::function<Start(const Task&)>& start_of, const Verdict* verdict) const {
    auto here = devices_.begin();
    for_alike(all, std::mem_fn(&Task::device), [&](Tasks tasks) {
      const Queue queue(*tasks.front().device);
      int stages = 0;
      for (const Task& task : tasks) stages = std::max(stages, task.form->stages);
      for (int stage = 0; stage < stages; ++stage) {
        for_alike(tasks, std::mem_fn(&Task::module), [&](Tasks alike) {
          const Form& form = *alike.front().form;
          if (stage < form.stages) refine(queue, alike, stage, start_of);
          for (int pass = 0; pass < form.pass_count; ++pass) {
            if (form.passes[pass].stage == stage) walk(queue, alike, pass, verdict);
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
      const at::Tensor fetched = here.memory.narrow(0, 0, count * sizeof(Progress) / 8).cpu();
      for (const Progress& progress :
           std::span(static_cast<const Progress*>(fetched.const_data_ptr()), count)) {
        for (std::size_t k = 0; k < totals.size(); ++k)
          totals[k] += progress.facts[all.front().form->first_total + k];
      }
    }
  }

  void clear() { devices_.clear(); }

 private:
  struct OnDevice {
    at::Tensor memory;  // Each tensor's Progress, and then its arrays and partial results.
    std::vector<Cohort> cohorts;
  };

  // How a pass goes over a tensor.
  struct Cut {
    Site site;
    Index count, blocks;
  };

  Cut cut(const Task& task, const Pass& pass) const {
    const Streams& streams = proof_.items[task.index].streams;
    Cut found{sites_[task.index], sites_[task.index].extents.count(pass.axes), 0};
    bool coded = false;
    for (int s = 0; s < proof_.stream_count; ++s)
      coded |= (pass.read | pass.written) >> s & 1 && is_coded(streams.format[s]);
    if ((pass.read | pass.written) == 0) found.site.rows = nullptr;
    found.site.width = found.site.rows ? found.count / task.rows.numel()
                       : coded         ? code_width(streams, found.count)
                                       : found.count;
    found.blocks = pass_blocks(found.count, found.site.width, pass_width(coded));
    return found;
  }

  Index bytes_for(const Task& task) const {
    const Form& form = *task.form;
    const Extents& extents = sites_[task.index].extents;
    Index partials = 0;
    for (const Pass& pass : std::span(form.passes, form.pass_count)) {
      for (const Operand& operand : std::span(pass.operands + pass.inputs, pass.outputs)) {
        if (operand.fold == Fold::kNone) continue;
        const Index size = extents.count(operand.axes), parts = parts_for(extents.count(pass.axes) / size);
        partials = std::max(partials, !operand.axes ? pass.outputs * cut(task, pass).blocks
                                      : parts > 1   ? size * parts
                                                    : 0);
      }
    }
    const bool doubles = proof_.items[task.index].streams.format[kParam] == Format::kDouble;
    return extents.offset(form.array_axes, form.array_count, doubles ? 8 : 4) + divided_up(partials, 2) * 16;
  }

  void refine(const Queue& queue, Tasks alike, int stage,
              const std::function<Start(const Task&)>& start_of) const {
    const auto same_start = [&](const Task& task) {
      return has_batches_ ? proof_.items[task.index].batch : proof_.store.slots[task.index].group;
    };
    for_alike(alike, same_start, [&](Tasks tasks) {
      Refine launch{start_of(tasks.front()), stage == 0, stage + 1 == tasks.front().form->stages, 0, {}};
      for (const Task& task : tasks) {
        const Site& site = sites_[task.index];
        launch.tensors[launch.count++] = {site.progress, site.extents, Index(task.index)};
        if (launch.count < Refine::kTensors && &task != &tasks.back()) continue;
        queue.launch(task.module->refine, 1, &launch);
        launch.count = 0;
      }
    });
  }

  void walk(const Queue& queue, Tasks tasks, int index, const Verdict* verdict) const {
    const Form& form = *tasks.front().form;
    const Pass& pass = form.passes[index];
    const Module& module = *tasks.front().module;
    const auto launch = [&](void* function, int operand, bool with_streams, auto blocks) {
      Launcher<Walk> launcher(queue, function);
      launcher.launch = {index, operand, pass.axes, {}, form.array_count, {}, verdict, {}};
      std::copy_n(form.array_axes, kMaxArrays, launcher.launch.array_axes);
      std::copy_n(pass.operands, kMaxOperands, launcher.launch.operands);
      for (const Task& task : tasks) {
        const Item& item = proof_.items[task.index];
        Streams streams = item.streams;
        if (item.sparse)
          streams.data[kGrad] = static_cast<char*>(const_cast<void*>(task.values.const_data_ptr()));
        const Cut found = cut(task, pass);
        if (const Index count = blocks(found))
          launcher.add(task.index, found.count, count, streams, with_streams ? item.present : 0, found.site);
      }
      launcher.flush();
    };
    bool walks = pass.written != 0, to_numbers = false;
    for (int k = pass.inputs; k < pass.inputs + pass.outputs; ++k) {
      const Operand& operand = pass.operands[k];
      to_numbers |= !operand.axes;
      walks |= operand.fold == Fold::kNone || !operand.axes;
      if (operand.fold == Fold::kNone || !operand.axes) continue;
      const auto size = [&](const Cut& cut) { return cut.site.extents.count(operand.axes); };
      const auto parts = [&](const Cut& cut) { return parts_for(cut.count / size(cut)); };
      launch(module.reduce, k, true,
             [&](const Cut& cut) { return divided_up(size(cut) * parts(cut), kThreads); });
      launch(module.fold, k, false,
             [&](const Cut& cut) { return parts(cut) > 1 ? divided_up(size(cut), kThreads) : 0; });
    }
    if (walks) launch(module.pass, 0, true, [](const Cut& cut) { return cut.blocks; });
    if (to_numbers) launch(module.total, 0, false, [](const Cut&) { return Index(1); });
  }

  const Proof& proof_;
  std::vector<Site> sites_;  // By parameter.
  std::vector<OnDevice> devices_;
  bool has_batches_ = false;
};

}  // namespace scriptoptim::native::cuda
