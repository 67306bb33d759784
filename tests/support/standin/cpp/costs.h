// A model of what torch's own CUDA operators cost.
//
// An operator is one launch, and moves its operands' bytes. A foreach or fused one fills ATen's tables of
// tensors, or, if its lists do not line up, is one launch for each tensor. The kernels of TorchScript's fuser
// count as a launch and no bytes.
#pragma once

#include <ATen/native/ForeachUtils.h>

#include <set>
#include <string>
#include <vector>

namespace standin {

using Lists = std::vector<std::vector<at::Tensor>>;

// These read a number or a size back. So does any copy between the host and a device.
inline bool waits(const std::string& name) {
  static const std::set<std::string> names{"_local_scalar_dense", "equal", "nonzero", "masked_select",
                                           "_coalesce"};
  return names.contains(name) || name.find("unique") != name.npos;
}

// How often an operator moves the bytes of an argument.
inline int crossings(const std::string& name, const c10::Argument& argument) {
  static const std::set<std::string> overwriting{"copy_", "_foreach_copy_", "fill_", "zero_"};
  const bool written = argument.alias_info() && argument.alias_info()->isWrite();
  const bool only_unscaling_writes = name.starts_with("_fused") && argument.name() == "grads";
  return written && !overwriting.contains(name) && !argument.is_out() && !only_unscaling_writes ? 2 : 1;
}

inline long table_launches(const Lists& lists) {
  constexpr long kChunk = 65536, kBlocks = 320,
                 kTensors[] = {110, 64, 48, 36, 30, 30};  // By the number of lists.
  long launches = 0, tensors = 0, blocks = 0;
  for (const at::Tensor& tensor : lists[0]) {
    ++tensors;
    for (long left = (tensor.numel() + kChunk - 1) / kChunk; left-- > 0;) {
      if (++blocks < kBlocks && (tensors < kTensors[lists.size() - 1] || left > 0)) continue;
      ++launches;
      blocks = 0;
      tensors = left > 0;
    }
  }
  return launches + (blocks > 0);
}

inline long launches_of(const std::string& name, Lists lists) {
  static const std::set<std::string> on_the_host{"sparse_dim", "dense_dim", "_nnz", "is_coalesced",
                                                 "resize_"};
  if (on_the_host.contains(name)) return 0;
  if (name == "cat") return (lists[0].size() + 127) / 128;
  const bool fused = name.starts_with("_fused");
  if (!fused && !name.starts_with("_foreach")) return 1;
  if (fused && name != "_fused_sgd_") lists.pop_back();  // The counts.
  const std::vector<at::TensorList> views(lists.begin(), lists.end());
  const bool line_up = name == "_foreach_copy_" ? at::native::_check_tensors_share_sizes_and_strides(views)
                                                : at::native::check_fast_path_restrictions(views);
  TORCH_CHECK(line_up || !fused,
              "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout");
  return line_up ? table_launches(lists) : lists[0].size();
}

}  // namespace standin
