#pragma once

#include <span>

#include "runner/data_file.h"

namespace scriptoptim {

// Tensors with equal first dimensions, in the order that a job takes them.
class Dataset {
 public:
  // Throws InputError. The data stays on the CPU, and each batch goes to `device`.
  Dataset(const std::string& path, c10::Device device);

  const std::string& path() const { return path_; }
  const DataFile& file() const { return file_; }
  int64_t rows() const { return file_.tensors.front().size(0); }

  // A copy of these rows, which a model is free to write to.
  std::vector<at::Tensor> batch(std::span<const int64_t> rows) const;

  // For messages: "float32 [100, 64], int64 [100]".
  std::string summary() const;

 private:
  std::string path_;
  c10::Device device_;
  DataFile file_;
};

// `count` consecutive row numbers.
std::vector<int64_t> row_range(int64_t first, int64_t count);

}  // namespace scriptoptim
