#pragma once

#include <memory>
#include <string>

namespace caffe2::serialize {
class PyTorchStreamReader;
}

namespace scriptoptim {

// Opens the zip archive that torch.save and torch.jit.save write.
// Throws std::runtime_error, with a message that names `path`, if it is missing, cut short or something else.
std::unique_ptr<caffe2::serialize::PyTorchStreamReader> open_archive(const std::string& path);

// Whether torch.jit.save wrote it, not torch.save.
bool holds_script(caffe2::serialize::PyTorchStreamReader& archive);

}  // namespace scriptoptim
