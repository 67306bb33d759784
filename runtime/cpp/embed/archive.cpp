#include "embed/archive.h"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/api/module.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "embed/atomic_file.h"
#include "embed/checksums.h"

namespace scriptoptim {

std::unique_ptr<caffe2::serialize::PyTorchStreamReader> open_archive(const std::string& path) {
  const auto refusal = [&](const std::string& cause) {
    return std::runtime_error("cannot read " + path + ": " + cause);
  };
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (error) throw refusal(error.message());
  if (is_directory(status)) throw refusal("it is a folder");
  if (!is_regular_file(status)) throw refusal("it is not a regular file");
  std::ifstream file(path, std::ios::binary);
  if (!file) throw refusal(std::strerror(errno));
  std::string start(4, '\0');
  start.resize(file.read(start.data(), 4).gcount());
  if (start.empty()) throw refusal("it is empty");
  if (start.starts_with('\x80')) {
    throw refusal(
        "it is a bare pickle, not an archive; load it in Python and save it again with the defaults");
  }
  if (!start.starts_with("PK")) throw refusal("it is not a PyTorch file");
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> archive;
  try {
    check_record_sizes(file);
    archive = std::make_unique<caffe2::serialize::PyTorchStreamReader>(path);
  } catch (const std::exception&) {
    throw refusal("it is cut short or damaged, or a zip file that PyTorch did not write");
  }
  try {
    verify_checksums(file, *archive);
  } catch (const std::exception& damage) {
    throw refusal(std::string("it is damaged: ") + damage.what());
  }
  return archive;
}

bool holds_script(caffe2::serialize::PyTorchStreamReader& archive) {
  return archive.hasRecord("constants.pkl");
}

void write_archive(const torch::jit::Module& module, const std::string& path) {
  AtomicFile file(path);
  std::ostream stream(&file);
  module.save(stream);
  file.commit();
}

}  // namespace scriptoptim
