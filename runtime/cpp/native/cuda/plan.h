// Decides which of a step's proved tensors go to a GPU, and gets ready all that could fail.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "native/cuda/modules.h"
#include "native/native.h"
#include "native/proof.h"
#include "native/refusal.h"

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

class Plan {
 public:
  Plan(const Kernel& kernel, std::string folder, Gpu policy, const Proof& proof)
      : kernel_(kernel), folder_(std::move(folder)), policy_(policy), proof_(proof) {
    if (const char* path = emulator_path()) {
      emulator_ = path;
      emulated_device_.emplace(open_library(emulator_), "emulated_device");
    }
  }

  // Negative on the CPU.
  int device_of(std::size_t index) const {
    return emulated_device_                ? emulated_device_->status(int(index))
           : proof_.param(index).is_cuda() ? proof_.param(index).get_device()
                                           : -1;
  }

  // False if the step that was last screened is for the CPU alone.
  bool is_wanted() const { return proof_.any_cuda || emulated_device_; }

  // Whether any parameter's device is being captured.
  bool capturing() {
    int last = -1;
    for (std::size_t i = 0; policy_ != Gpu::kPortable && i < proof_.items.size(); ++i) {
      const int index = device_of(i);
      if (index < 0 || index == std::exchange(last, index)) continue;
      bool found = false;
      attempt([&] { found = Queue(Modules::device(emulator_, index)).capturing(); });
      if (found) return true;
    }
    return false;
  }

  // Moves to `rest` those on a GPU that it cannot step. With `measure`, the tasks take the sums over all
  // groups.
  void make(Gradients grads, std::vector<std::size_t>& safe, std::vector<std::int64_t>& rest,
            bool counts_on_device, const Rank* measure = nullptr) {
    tasks.clear();
    if (!is_wanted()) return;
    Variant last = kMeasuring;
    Proof::decline(safe, rest, [&](std::size_t i) {
      const int device = device_of(i);
      if (device < 0) return false;
      const Rank* staged = measure ? measure : kernel_.update ? nullptr : proof_.items[i].rank;
      if (staged &&
          ((staged->form->late_scalars && !counts_on_device) || count_names(kernel_.options) > kMaxOptions))
        return true;
      Task task{nullptr, nullptr, i, staged ? staged->form : nullptr, {}, {}};
      const Variant variant = variant_of(proof_.items[i]) | Variant(staged ? staged->form_index + 1 : 0)
                                                                << kFormShift;
      // Neighbours are nearly always alike.
      if (!tasks.empty() && tasks.back().device->index == device && variant == last) {
        task.device = tasks.back().device;
        task.module = tasks.back().module;
      } else if (!attempt([&] {
                   task.device = &Modules::device(emulator_, device);
                   task.module = &Modules::module(*task.device, kernel_, variant, folder_);
                 })) {
        return true;
      }
      if (proof_.items[i].sparse) find_rows(task, grads[i].toTensor());
      last = variant;
      tasks.push_back(std::move(task));
      return false;
    });
    const auto before = [](const Task& a, const Task& b) {
      return a.device != b.device ? a.device->index < b.device->index : std::less<>()(a.module, b.module);
    };
    if (!std::is_sorted(tasks.begin(), tasks.end(), before))
      std::stable_sort(tasks.begin(), tasks.end(), before);
  }

  // Or null.
  const Module* measuring(const Device& device) {
    const Module* module = nullptr;
    attempt([&] { module = &Modules::module(device, kernel_, kMeasuring, folder_); });
    return module;
  }

  std::vector<Task> tasks;

 private:
  // Repeats are summed in float32, as on the CPU.
  static Format gradient_format(const Item& item) {
    const Format format = item.streams.format[kGrad];
    return item.sparse && size_of(format) == 2 ? Format::kFloat : format;
  }

  Variant variant_of(const Item& item) const {
    Variant variant = Variant(gradient_format(item)) << 4 * kGrad;
    for (int s = 0; s < proof_.stream_count; ++s) {
      if (s != kGrad && item.present >> s & 1) variant |= Variant(item.streams.format[s]) << 4 * s;
      if (item.streams.compact && item.streams.compact->random >> s & 1) variant |= Variant(8) << 4 * s;
    }
    return variant;
  }

  void find_rows(Task& task, const at::Tensor& given) const {
    at::Tensor grad = given.detach();
    if (size_of(format_of(grad.scalar_type())) == 2) grad = grad.to(c10::kFloat);
    if (proof_.store.groups[proof_.store.slots[task.index].group].coalesce) grad = grad.coalesce();
    const at::Tensor indices = parts_of(grad).indices();
    task.values = parts_of(grad).values().contiguous();
    task.rows = indices.new_zeros({indices.size(1)});
    for (std::int64_t dim = 0; dim < indices.size(0); ++dim)
      task.rows.mul_(grad.size(dim)).add_(indices.select(0, dim));
  }

  template <class Action>
  bool attempt(Action action) {
    if (policy_ == Gpu::kPortable) return false;
    try {
      return action(), true;
    } catch (const std::runtime_error& error) {
      if (policy_ == Gpu::kRequired) refuse(std::string("the CUDA kernel cannot be had: ") + error.what());
      TORCH_WARN("scriptoptim: running the portable kernel on the GPU: ", error.what());
      policy_ = Gpu::kPortable;
      return false;
    }
  }

  const Kernel& kernel_;
  const std::string folder_;
  Gpu policy_;
  const Proof& proof_;
  std::string emulator_;
  std::optional<Function> emulated_device_;
};

}  // namespace scriptoptim::native::cuda
