// Runs any of torch's operators for the stand-in's devices: checks CUDA's rules, counts, and calls the CPU's
// kernel.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_map>

#include "costs.h"
#include "tensors.h"

namespace standin {

class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        stack_(stack),
        name_(op.schema().name().substr(std::size("aten::") - 1)),
        first_(stack.size() - op.schema().arguments().size()) {
    const auto& results = op.schema().returns();
    is_view_ = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
  }

  void run() {
    for (std::size_t i = first_; i < stack_.size(); ++i)
      take(stack_[i], op_.schema().arguments()[i - first_]);
    check_devices();
    const bool is_idle = is_view_ || (!operands_.empty() && !has_elements_ && name_ != "arange");
    const long launches = is_idle ? 0 : launches_of(name_, lists_);
    TORCH_CHECK(!switches.capturing || launches == 0, "the stand-in cannot capture torch's own ", name_);
    for (const auto& [_, operand] : operands_) use(operand.on_device, operand.written);
    if (reads_back_) wait();
    call_on_cpu();
    for (std::size_t i = first_; i < stack_.size(); ++i)
      map_tensors(stack_[i], [&](auto& t) { return result(t); });
    counts.launches += launches;
    counts.bytes += launches > 0 ? bytes_ : 0;
  }

 private:
  struct Operand {
    at::Tensor on_device, on_host;
    bool written;
  };

  template <class Function>
  static void map_tensors(c10::IValue& value, Function function) {
    if (value.isTensor() && value.toTensor().defined()) {
      value = function(value.toTensor());
    } else if (value.isList()) {
      c10::impl::GenericList list = value.toList().copy();
      for (std::size_t i = 0; i < list.size(); ++i) {
        c10::IValue item = list.get(i);
        map_tensors(item, function);
        list.set(i, item);
      }
      value = list;
    }
  }

  // Puts the CPU's view of an argument in its place.
  void take(c10::IValue& value, const c10::Argument& argument) {
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool are_indices = value.isOptionalTensorList() && !value.isTensorList();
    if (value.isTensorList() && !value.toListRef().empty()) lists_.push_back(value.toTensorVector());
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device_ = gpu(value.toDevice().index());
      value = c10::Device(c10::kCPU);
    }
    map_tensors(value, [&](const at::Tensor& tensor) {
      reads_back_ |= are_indices && tensor.scalar_type() == c10::kBool && name_ == "index";
      has_elements_ |= tensor.numel() > 0;
      if (!tensor.is_cuda()) {
        has_host_number_ = true;
        has_host_tensor_ |= written || (tensor.dim() > 0 && !are_indices);
        return tensor;
      }
      if (!tensor.is_sparse()) bytes_ += tensor.nbytes() * crossings(name_, argument);
      auto [place, is_new] = operands_.try_emplace(tensor.unsafeGetTensorImpl());
      if (is_new) {
        place->second = {tensor, relabelled(tensor, c10::kCPU), false};
        originals_[place->second.on_host.unsafeGetTensorImpl()] = tensor;
      }
      place->second.written |= written;
      return place->second.on_host;
    });
  }

  void check_devices() {
    const bool copies = name_ == "copy_" || name_ == "copy_sparse_to_sparse_";
    reads_back_ |= copies ? has_host_number_ && has_elements_ : waits(name_);
    bool mixed = has_host_tensor_ && !operands_.empty();
    for (const auto& [_, operand] : operands_) {
      mixed |= device_ && *device_ != operand.on_device.device();
      device_ = operand.on_device.device();
    }
    TORCH_CHECK(copies || !mixed, "Expected all tensors to be on the same device: ", name_);
  }

  void use(const at::Tensor& tensor, bool writes) const {
    if (is_view_ || tensor.is_sparse()) return;
    if (Allocation* found = find_allocation(tensor.storage().data())) found->use(current_stream, writes);
  }

  void wait() const {
    ++counts.waits;
    TORCH_CHECK(!switches.capturing, "operation not permitted when stream is capturing: ", name_);
    TORCH_CHECK(!switches.refusing_waits, "called a synchronizing CUDA operation: ", name_);
    host_waits_for(current_stream);
  }

  void call_on_cpu() {
    const at::AutoDispatchBelowADInplaceOrView guard;
    // CUDA's fused optimizers compute in float32, and the CPU's do not.
    std::vector<std::pair<at::Tensor, at::Tensor>> widened;
    for (std::size_t i = first_; name_.starts_with("_fused") && i < stack_.size(); ++i) {
      map_tensors(stack_[i], [&](const at::Tensor& tensor) {
        return tensor.itemsize() == 2 ? widened.emplace_back(tensor, tensor.to(c10::kFloat)).second : tensor;
      });
    }
    op_.callBoxed(stack_);
    for (const auto& [half, wide] : widened) half.copy_(wide);
    for (const auto& [_, operand] : operands_) {
      if (operand.written) take_over(operand.on_device, operand.on_host, operand.on_device.device());
    }
  }

  at::Tensor result(const at::Tensor& tensor) {
    if (const auto found = originals_.find(tensor.unsafeGetTensorImpl()); found != originals_.end())
      return found->second;
    if (name_.starts_with("copy_")) return tensor;  // To the CPU.
    if (!tensor.is_sparse()) bytes_ += tensor.nbytes();
    const at::Tensor made = relabelled(tensor, device_.value_or(gpu(-1)));
    use(made, true);
    return made;
  }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  const std::string name_;
  const std::size_t first_;
  std::unordered_map<c10::TensorImpl*, Operand> operands_;
  std::unordered_map<c10::TensorImpl*, at::Tensor> originals_;  // By the CPU's view.
  Lists lists_;
  std::optional<c10::Device> device_;
  long bytes_ = 0;
  bool is_view_, has_elements_ = false, reads_back_ = false;
  // Most operators take a CPU tensor with no dimensions for a number.
  bool has_host_number_ = false, has_host_tensor_ = false;
};

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::lock_guard lock(mutex);
  Call(op, *stack).run();
}

}  // namespace standin
