// The script interface `Native` (scripted/step/kernels.py): has a step's tensors proved, and hands each to
// the runner of its device.
#pragma once

#include <tuple>
#include <vector>

#include "native/accelerator.h"
#include "native/batches.h"
#include "native/cpu/runner.h"
#include "native/cpu/staged.h"
#include "native/watch.h"

namespace scriptoptim::native {

class Stepper : public torch::CustomClassHolder {
 public:
  // `folder` is where compiled CUDA kernels are kept.
  Stepper(const Kernel& kernel, const std::string& folder, Gpu gpu)
      : proof_(kernel), cpu_(kernel), staged_(proof_, batches_), folder_(folder), policy_(gpu) {}

  // The methods below work on the store that was last read.
  Stepper& read(const c10::ivalue::Object& store) { return proof_.refresh(store), *this; }

  // For a store that no script has.
  void read(const StoreView& store) {
    proof_.store = store;
    proof_.start_over();
  }

  c10::impl::GenericList gather() {
    c10::impl::GenericList grads(c10::OptionalType::ofTensor());
    grads.reserve(proof_.items.size());
    for (const Slot& slot : proof_.store.slots) {
      const at::Tensor& grad = slot.tensors[kParam].unsafeGetTensorImpl()->grad();
      grads.push_back(grad.defined() ? c10::IValue(grad) : c10::IValue());
    }
    return grads;
  }

  c10::List<std::int64_t> screen(Gradients grads, bool may_capture) {
    c10::List<std::int64_t> doubtful = proof_.screen(grads);
    if (proof_.any_cuda && policy_ != Gpu::kNever && !has_opened_gpu_) {
      gpu_ = open_accelerator(proof_, folder_, policy_);
      has_opened_gpu_ = true;
    }
    if (!may_capture && proof_.any_cuda && gpu_->capturing()) {
      refuse(
          "this step cannot be captured in a CUDA graph, since its counts are on the CPU: pass "
          "capturable=True and capture opt.step()");
    }
    return doubtful;
  }

  // Leaves the gradients on a GPU to the script: reading their sum waits, whoever takes it.
  std::tuple<double, c10::List<std::int64_t>> sum_of_squares(Gradients grads) {
    c10::List<std::int64_t> rest;
    cpu_.clear();
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].isNone()) continue;
      // Also those that `screen` doubted, so that the first step adds up as the later ones do.
      Item& item = proof_.items[i];
      const at::Tensor& grad = grads[i].toTensor();
      const Index count = !grad.is_cpu() ? 0
                          : item.proved  ? item.count
                                         : Proof::describe_gradient(item, grad);
      count > 0 ? cpu_.add(item, count) : rest.push_back(i);
    }
    return {cpu_.sum_of_squares(), rest};
  }

  // The rule's sums over all groups, and the parameters that it has left. It waits for a GPU.
  std::tuple<std::vector<double>, c10::List<std::int64_t>> totals(Gradients grads, double factor) {
    const Rank* measure = proof_.kernel.measure;
    proof_.finish(grads, safe_, rest_);
    Proof::decline(safe_, rest_, [&](std::size_t i) {
      return !measure || proof_.items[i].sparse || proof_.param(i).is_complex();
    });
    gpu_->plan(grads, safe_, rest_, false, measure);
    join_batches(factor, measure);
    std::vector<double> totals(safe_.empty() ? 0 : measure->form->total_count);
    if (!safe_.empty()) {
      staged_.add_totals(on_cpu(), totals);
      gpu_->add_totals(batches_, totals);
    }
    std::sort(rest_.begin(), rest_.end());
    return {totals, c10::List<std::int64_t>(c10::IntArrayRef(rest_))};
  }

  // Returns the parameters that it has left.
  c10::List<std::int64_t> apply(Gradients grads, double factor, bool bump) {
    proof_.finish(grads, safe_, rest_);
    gpu_->plan(grads, safe_, rest_, false, nullptr);
    join_batches(factor);
    if (proof_.kernel.reach == Reach::kBatch && !rest_.empty()) {  // No batch may be split between kernels.
      Proof::decline(safe_, rest_, [](std::size_t) { return true; });
      gpu_->plan(grads, safe_, rest_, false, nullptr);
    }
    // Nothing has been written up to here, and a GPU takes its memory before its first launch.
    // A driver can still refuse a launch, so the counts wait for those.
    const std::vector<std::size_t>& here = on_cpu();
    gpu_->update(batches_);
    batches_.commit(proof_, safe_);
    if (bump) bump_versions();
    cpu_.clear();
    for (const std::size_t i : here) {
      const Item& item = proof_.items[i];
      if (item.sparse) {
        cpu::update_rows(proof_, i, batches_, grads[i].toTensor());
      } else if (proof_.kernel.update) {
        cpu_.add(item, item.count);
      }
    }
    proof_.kernel.update ? cpu_.update(batches_) : staged_.update(here);
    batches_.write_back(proof_.store);
    std::sort(rest_.begin(), rest_.end());
    return c10::List<std::int64_t>(c10::IntArrayRef(rest_));
  }

  // Of the last `apply`: how many it has stepped, and those of the rest that may share memory.
  std::int64_t stepped() const { return safe_.size(); }

  c10::List<std::int64_t> overlapping() {
    c10::List<std::int64_t> found;
    for (const std::int64_t i : rest_) {
      if (!proof_.has_own_memory(i)) found.push_back(i);
    }
    return found;
  }

  bool counts_on_gpu() const { return !proof_.store.scalars.is_cpu(); }

  // Measures and applies with no word to the host. Returns the number of parameters or, having done
  // nothing, -1 unless they are all dense and safe, and on one GPU.
  std::int64_t step_on_gpu(Gradients grads, const Request& request, bool bump) {
    if (!proof_.any_cuda) return -1;
    proof_.finish(grads, safe_, rest_);
    // A plan would launch kernels to find the rows of a sparse gradient, and `apply` find them again.
    for (const std::size_t i : safe_) {
      if (proof_.items[i].sparse) return -1;
    }
    gpu_->plan(grads, safe_, rest_, request.counts_on_device, nullptr);
    if (safe_.empty() || !rest_.empty() || !gpu_->can_step_alone(safe_.size(), request)) return -1;
    if (!request.counts_on_device) {
      join_batches(1);
      if (!rest_.empty()) return -1;
    }
    gpu_->step_alone(request, batches_);
    if (!request.counts_on_device) {
      batches_.commit(proof_, safe_);
      batches_.write_back(proof_.store);
    }
    if (bump) bump_versions();
    return safe_.size();
  }

  Tally settle() { return gpu_->settle(); }
  at::Tensor norm_on_gpu() const { return gpu_->norm(); }

  Watch watch;

 private:
  const std::vector<std::size_t>& on_cpu() {
    if (!proof_.any_cuda) return safe_;
    on_cpu_ = safe_;
    std::erase_if(on_cpu_, [&](std::size_t i) { return proof_.param(i).is_cuda(); });
    return on_cpu_;
  }

  void join_batches(double factor, const Rank* measure = nullptr) {
    batches_.begin(proof_.store, factor);
    Proof::decline(safe_, rest_, [&](std::size_t i) {
      Item& item = proof_.items[i];
      const bool joined = batches_.join(proof_.store, i, item, *(measure ? measure : item.rank)->form);
      if (!joined) gpu_->leave(i);
      return !joined;
    });
  }

  void bump_versions() const {
    for (const std::size_t i : safe_) {
      c10::TensorImpl& param = *proof_.param(i).unsafeGetTensorImpl();
      if (!param.is_inference()) param.bump_version();
    }
  }

  Proof proof_;
  Batches batches_;
  cpu::Runner cpu_;
  cpu::Staged staged_;
  const std::string folder_;
  const Gpu policy_;
  std::unique_ptr<Accelerator> gpu_ = std::make_unique<Accelerator>(proof_);
  bool has_opened_gpu_ = false;
  std::vector<std::size_t> safe_, on_cpu_;
  std::vector<std::int64_t> rest_;
};

}  // namespace scriptoptim::native
