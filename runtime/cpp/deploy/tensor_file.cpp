#include "deploy/tensor_file.h"

#include <c10/util/accumulate.h>

#include "common/input_error.h"

namespace scriptoptim {

TensorFile::TensorFile(const std::string& path, const std::vector<Outline>& tensors)
    : file_(path), tensors_(tensors) {
  const SafetensorsLayout layout =
      as_input_error([&] { return lay_out_safetensors(tensors); }, "cannot write " + path + ": ");
  file_.sputn(layout.start.data(), std::ssize(layout.start));
  offsets_ = layout.offsets;
}

void TensorFile::append(size_t index, const at::Tensor& piece, int64_t axis) {
  const at::Tensor plain = piece.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous();
  if (plain.numel() == 0) return;
  // One run of bytes for each index of the axes before that one.
  const int64_t runs = c10::multiply_integers(plain.sizes().slice(0, axis));
  const int64_t bytes = static_cast<int64_t>(plain.nbytes()) / runs;
  const int64_t stride = c10::multiply_integers(tensors_[index].sizes) * plain.element_size() / runs;
  for (int64_t run = 0; run < runs; ++run) {
    file_.pubseekpos(offsets_[index] + run * stride);
    file_.sputn(static_cast<const char*>(plain.const_data_ptr()) + run * bytes, bytes);
  }
  offsets_[index] += bytes;
}

}  // namespace scriptoptim
