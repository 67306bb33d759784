// TorchScript's fuser for GPUs, with torch's own interpreter in place of its CUDA compiler.
#pragma once

#include <torch/csrc/jit/tensorexpr/eval.h>

#include "tensors.h"

namespace standin {

struct FusedKernel : torch::jit::tensorexpr::SimpleIREvaluator {
  FusedKernel(torch::jit::tensorexpr::StmtPtr body, const std::vector<BufferArg>& buffers, c10::Device device,
              const std::string& name)
      : SimpleIREvaluator(body, buffers, device, name) {
    ++counts.fuser_compilations;
  }

  void call_raw(const std::vector<void*>& pointers) override {
    std::vector<void*> readable;
    for (void* pointer : pointers) readable.push_back(on_host(pointer));
    ++counts.launches;
    if (!switches.only_counting) SimpleIREvaluator::call_raw(readable);
  }

  at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                           std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                           std::optional<c10::Device> device, std::optional<bool> pinned) override {
    return standin::empty_strided(sizes, strides, dtype, layout, device, pinned);
  }
};

}  // namespace standin
