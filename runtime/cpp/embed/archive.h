#pragma once

#include <memory>
#include <string>

namespace caffe2::serialize {
class PyTorchStreamReader;
}

namespace torch::jit {
struct Module;
}

namespace scriptoptim {

// Opens the zip archive that torch.save and torch.jit.save write, and verifies its checksums.
// Throws std::runtime_error, with a message that names `path`, if it is missing, damaged or something else.
std::unique_ptr<caffe2::serialize::PyTorchStreamReader> open_archive(const std::string& path);

// Whether torch.jit.save wrote it, not torch.save.
bool holds_script(caffe2::serialize::PyTorchStreamReader& archive);

// Streams `module` to `path`, as an AtomicFile.
void write_archive(const torch::jit::Module& module, const std::string& path);

}  // namespace scriptoptim
