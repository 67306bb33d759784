// How parameters and gradients travel. A tensor costs the transport far more than a few kilobytes do, so
// small ones of a dtype go as one. runtime/distributed/_client/packing.py is the trainer's side.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/ops/cat.h>

#include <map>
#include <numeric>

#include "server/message.h"

namespace scriptoptim::server {

using Gradients = c10::List<std::optional<at::Tensor>>;

inline size_t bytes_of(const std::vector<at::Tensor>& tensors) {
  size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += tensor.nbytes();
  return bytes;
}

// Tensor i stands for the next counts[i] of `indices`, which are parameters' places. With a count of 1 it is
// that parameter's as it is; with more, theirs flattened and joined.
class Packing {
 public:
  explicit Packing(std::vector<at::Tensor> params) : params_(std::move(params)) {
    constexpr size_t kSmallBytes = 64 << 10;
    std::map<at::ScalarType, std::vector<int64_t>> small;
    for (int64_t i = 0; i < std::ssize(params_); ++i) {
      if (params_[i].nbytes() <= kSmallBytes) {
        small[params_[i].scalar_type()].push_back(i);
      } else {
        packs_.push_back({i});
      }
    }
    for (auto& [dtype, pack] : small) packs_.push_back(std::move(pack));
  }

  // Each parameter's dtype and shape.
  c10::IValue outlines() const {
    std::vector<c10::IValue> outlines;
    for (const at::Tensor& param : params_)
      outlines.push_back(c10::ivalue::Tuple::create(dtype_name(param), param.sizes().vec()));
    return c10::ivalue::Tuple::create(std::move(outlines));
  }

  // A copy of the parameters, as (tensors, counts, indices).
  c10::IValue pack() const {
    const c10::InferenceMode no_autograd;
    std::vector<at::Tensor> tensors;
    std::vector<int64_t> counts, indices;
    for (const auto& pack : packs_) {
      std::vector<at::Tensor> parts;
      for (const int64_t i : pack) parts.push_back(pack.size() == 1 ? params_[i] : params_[i].flatten());
      tensors.push_back(pack.size() == 1 ? parts[0].clone() : at::cat(parts));
      counts.push_back(std::ssize(pack));
      indices.insert(indices.end(), pack.begin(), pack.end());
    }
    return c10::ivalue::Tuple::create(tensors, counts, indices);
  }

  // One entry for each parameter. Whether a tensor that came alone fits its parameter is the engine's to say.
  Gradients unpack(const std::vector<at::Tensor>& tensors, const std::vector<int64_t>& counts,
                   const std::vector<int64_t>& indices) const {
    TORCH_CHECK_VALUE(tensors.size() == counts.size(), kMalformed, "its tensors and counts differ in number");
    std::vector<bool> seen(params_.size());
    for (const int64_t i : indices) {
      TORCH_CHECK_VALUE(i >= 0 && i < std::ssize(params_) && !seen[i], kMalformed, "parameter ", i,
                        " does not exist or is named twice");
      seen[i] = true;
    }
    Gradients grads;
    grads.resize(params_.size());
    c10::IntArrayRef rest = indices;
    for (size_t i = 0; i < tensors.size(); ++i) {
      TORCH_CHECK_VALUE(counts[i] > 0 && counts[i] <= std::ssize(rest), kMalformed,
                        "a count is out of range");
      split(tensors[i], rest.slice(0, counts[i]), grads);
      rest = rest.slice(counts[i]);
    }
    TORCH_CHECK_VALUE(rest.empty(), kMalformed, "it names more parameters than it has gradients");
    return grads;
  }

 private:
  static constexpr char kMalformed[] = "the push is malformed: ";

  void split(const at::Tensor& tensor, c10::IntArrayRef pack, Gradients& grads) const {
    if (pack.size() == 1) return grads.set(pack[0], tensor);
    std::vector<int64_t> sizes;
    for (const int64_t i : pack) sizes.push_back(params_[i].numel());
    const int64_t total = std::reduce(sizes.begin(), sizes.end());
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && tensor.dim() == 1 && tensor.numel() == total,
                      kMalformed, "a pack has shape ", tensor.sizes(), ", but should hold ", total,
                      " values");
    const std::vector<at::Tensor> parts = tensor.split_with_sizes(sizes);
    for (size_t i = 0; i < pack.size(); ++i) {
      const at::Tensor& param = params_[pack[i]];
      grads.set(pack[i], param.dim() == 1 ? parts[i] : parts[i].view(param.sizes()));
    }
  }

  std::vector<at::Tensor> params_;
  std::vector<std::vector<int64_t>> packs_;
};

}  // namespace scriptoptim::server
