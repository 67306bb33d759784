// Decides which of a step's proved tensors go to a GPU, and gets ready all that could fail.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "native/accelerator.h"
#include "native/cuda/modules.h"

namespace scriptoptim::native::cuda {

// One parameter's update on a GPU.
struct Task {
  const Device* device;
  const Module* module;
  std::size_t index;
  const Form* form;  // Null for the one pass of an elementwise rule.
  // Of a sparse gradient: its values with repeats summed, and the row that each belongs to.
  at::Tensor values, rows;
};

// Calls body(some) for each stretch of tasks that have one key.
template <class Key, class Body>
void for_alike(std::span<const Task> tasks, Key key, Body body) {
  for (auto first = tasks.begin(), last = first; first != tasks.end(); first = last) {
    last = std::find_if(first, tasks.end(), [&](const Task& task) { return key(task) != key(*first); });
    body(std::span(first, last));
  }
}

// Throws std::runtime_error unless a module steps tensors like parameter `index` as the CPU kernel does. It
// is in trial.h, since it takes whole steps.
void run_trial(const Proof& proof, std::size_t index, const Variant& variant, const std::string& folder);

class Plan {
 public:
  Plan(std::string folder, Gpu policy, const Proof& proof)
      : kernel_(proof.kernel), folder_(std::move(folder)), policy_(policy), proof_(proof) {}

  // Negative on the CPU.
  int device_of(std::size_t index) const {
    return proof_.param(index).is_cuda() ? proof_.param(index).get_device() : -1;
  }

  bool capturing() {
    int last = -1;
    for (std::size_t i = 0; !has_failed_ && i < proof_.items.size(); ++i) {
      const int index = device_of(i);
      if (index < 0 || index == std::exchange(last, index)) continue;
      bool found = false;
      attempt([&] { found = Queue(Modules::device(index)).capturing(); });
      if (found) return true;
    }
    return false;
  }

  void make(Gradients grads, std::vector<std::size_t>& safe, std::vector<std::int64_t>& rest,
            bool counts_on_device, const Rank* measure) {
    tasks.clear();
    if (!proof_.any_cuda) return;
    Variant last;
    Proof::decline(safe, rest, [&](std::size_t i) {
      const int device = device_of(i);
      if (device < 0) return false;
      const Item& item = proof_.items[i];
      const Rank* staged = measure ? measure : kernel_.update ? nullptr : item.rank;
      if (staged && !can_stage(*staged->form, grads[i].toTensor(), counts_on_device)) return true;
      Task task{nullptr, nullptr, i, staged ? staged->form : nullptr, {}, {}};
      const Variant variant{formats_of(item), staged ? staged->form_index : -1, item.sparse};
      // Neighbours are nearly always alike.
      if (!tasks.empty() && tasks.back().device->index == device && variant == last) {
        task.device = tasks.back().device;
        task.module = tasks.back().module;
      } else if (!attempt(
                     [&] { task.module = &load(*(task.device = &Modules::device(device)), variant, i); })) {
        return true;
      }
      if (item.sparse) find_rows(task, grads[i].toTensor());
      last = variant;
      tasks.push_back(std::move(task));
      return false;
    });
  }

  // Brings together the tasks that can share a launch.
  void order(bool by_batch) {
    const auto key = [&](const Task& task) {
      const unsigned batch = by_batch ? proof_.items[task.index].batch : 0;
      return std::tuple(task.device->index, reinterpret_cast<Word>(task.module), batch);
    };
    if (!std::ranges::is_sorted(tasks, {}, key)) std::ranges::stable_sort(tasks, {}, key);
  }

  // For the device of the first task. Or null.
  const Module* measuring() {
    const Module* module = nullptr;
    attempt([&] { module = &load(*tasks.front().device, {}, tasks.front().index); });
    return module;
  }

  std::vector<Task> tasks;

 private:
  // Repeats are summed in float32, as on the CPU.
  static Format gradient_format(const Item& item) {
    const Format format = item.streams.format[kGrad];
    return item.sparse && size_of(format) == 2 ? Format::kFloat : format;
  }

  Word formats_of(const Item& item) const {
    Word formats = Word(gradient_format(item)) << 4 * kGrad;
    for (int s = 0; s < proof_.stream_count; ++s) {
      if (s != kGrad && item.present >> s & 1) formats |= Word(item.streams.format[s]) << 4 * s;
      if (item.streams.compact && item.streams.compact->random >> s & 1) formats |= Word(8) << 4 * s;
    }
    return formats;
  }

  bool can_stage(const Form& form, const at::Tensor& grad, bool counts_on_device) const {
    const Index count = (grad.is_sparse() ? grad._values() : grad).numel();
    const bool fits_points = form.array_count == 0 || count >> 32 == 0;  // See points.cuh.
    return fits_points && (counts_on_device || !form.late_scalars) &&
           count_names(kernel_.options) <= kMaxOptions;
  }

  const Module& load(const Device& device, const Variant& variant, std::size_t index) const {
    return Modules::module(device, kernel_, variant, folder_,
                           [&] { run_trial(proof_, index, variant, folder_); });
  }

  void find_rows(Task& task, const at::Tensor& given) const {
    at::Tensor grad = given.detach();
    if (size_of(format_of(grad.scalar_type())) == 2) grad = grad.to(c10::kFloat);
    if (proof_.store.groups[proof_.store.slots[task.index].group].coalesce) grad = grad.coalesce();
    const at::Tensor indices = grad._indices();
    task.values = grad._values().contiguous();
    task.rows = indices.new_zeros({indices.size(1)});
    for (std::int64_t dim = 0; dim < indices.size(0); ++dim)
      task.rows.mul_(grad.size(dim)).add_(indices.select(0, dim));
  }

  template <class Action>
  bool attempt(Action action) {
    if (has_failed_) return false;
    try {
      return action(), true;
    } catch (const std::runtime_error& error) {
      report_no_gpu(policy_, error.what());
      has_failed_ = true;
      return false;
    }
  }

  const Kernel& kernel_;
  const std::string folder_;
  const Gpu policy_;
  const Proof& proof_;
  bool has_failed_ = false;
};

}  // namespace scriptoptim::native::cuda
