#include "deploy/tensor_file.h"

#include "common/input_error.h"

namespace scriptoptim {

TensorFile::TensorFile(const std::string& path, const std::vector<Outline>& tensors) : file_(path) {
  const SafetensorsLayout layout =
      as_input_error([&] { return lay_out_safetensors(tensors); }, "cannot write " + path + ": ");
  file_.sputn(layout.start.data(), std::ssize(layout.start));
  offsets_ = layout.offsets;
}

void TensorFile::append(size_t index, const at::Tensor& piece) {
  const at::Tensor plain = piece.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous();
  const auto bytes = static_cast<int64_t>(plain.nbytes());
  file_.pubseekpos(offsets_[index]);
  file_.sputn(static_cast<const char*>(plain.const_data_ptr()), bytes);
  offsets_[index] += bytes;
}

}  // namespace scriptoptim
