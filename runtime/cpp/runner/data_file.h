#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace scriptoptim {

struct DataFile {
  std::vector<at::Tensor>
      tensors;  // On the CPU, and detached. Views share their storage, as they did when saved.
  std::vector<std::string> names;  // For messages: "tensor 0", or "tensor 'x'".
  uint64_t checksum = 0;
};

// Reads what torch.save writes for a tensor, or for a tuple, list or dict of them. Throws InputError.
DataFile read_data_file(const std::string& path);

}  // namespace scriptoptim
