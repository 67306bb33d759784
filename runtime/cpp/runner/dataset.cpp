#include "runner/dataset.h"

#include <ATen/ops/from_blob.h>

#include <numeric>

#include "runner/input_error.h"

namespace scriptoptim {

Dataset::Dataset(const std::string& path, c10::Device device)
    : path_(path), device_(device), file_(read_data_file(path)) {
  const auto& [tensors, names, checksum] = file_;
  if (tensors.empty()) throw InputError(path + " is empty: it holds no tensors");
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].dim() == 0) {
      throw InputError(
          c10::str(path, ": ", names[i], " is a scalar, but each tensor needs a row for each example"));
    }
    if (tensors[i].size(0) != rows()) {
      throw InputError(c10::str(path, ": ", names[i], " has ", tensors[i].size(0), " rows, but ", names[0],
                                " has ", rows(), "; the first dimensions must be equal"));
    }
  }
  if (rows() == 0) throw InputError(path + " is empty: its tensors have 0 rows");
}

std::vector<at::Tensor> Dataset::batch(std::span<const int64_t> rows) const {
  const at::Tensor index = at::from_blob(const_cast<int64_t*>(rows.data()), {std::ssize(rows)}, at::kLong);
  std::vector<at::Tensor> batch;
  batch.reserve(file_.tensors.size());
  for (const at::Tensor& tensor : file_.tensors) {
    batch.push_back(tensor.index_select(0, index));
    if (!device_.is_cpu()) batch.back() = batch.back().to(device_);
  }
  return batch;
}

std::string Dataset::summary() const {
  std::string text;
  for (const at::Tensor& tensor : file_.tensors) {
    text += c10::str(text.empty() ? "" : ", ", c10::getDtypeNames(tensor.scalar_type()).first, " ",
                     tensor.sizes());
  }
  return text;
}

std::vector<int64_t> row_range(int64_t first, int64_t count) {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

}  // namespace scriptoptim
