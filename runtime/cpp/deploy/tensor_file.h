#pragma once

#include <ATen/core/Tensor.h>

#include "embed/atomic_file.h"
#include "formats/safetensors.h"

namespace scriptoptim {

// A safetensors file whose tensors are written piece by piece, so that none need fit in memory. It appears
// whole or not at all.
class TensorFile {
 public:
  // Throws InputError if the format cannot hold these tensors.
  TensorFile(const std::string& path, const std::vector<Outline>& tensors);

  // The next piece of the tensor `index`, along `axis`.
  void append(size_t index, const at::Tensor& piece, int64_t axis = 0);
  void commit() { file_.commit(); }

 private:
  AtomicFile file_;
  const std::vector<Outline> tensors_;
  std::vector<int64_t> offsets_;
};

}  // namespace scriptoptim
