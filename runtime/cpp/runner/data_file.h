#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace scriptoptim {

struct DataFile {
  // On the CPU, and detached. Views share their storage, as they did when saved.
  std::vector<at::Tensor> tensors;
  // For messages: "tensor 0", or "tensor 'x'".
  std::vector<std::string> names;
  uint64_t checksum = 0;
};

// Reads what torch.save writes for a tensor, or for a tuple, list or dict of them. Throws InputError.
DataFile read_data_file(const std::string& path);

}  // namespace scriptoptim
