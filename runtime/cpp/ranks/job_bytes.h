// A job travels between ranks as the bytes of its file, so that only rank 0 needs to have that.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace scriptoptim {

at::Tensor read_bytes(const std::string& path);

// A file that holds `bytes`, takes no disk, and lasts as long as this object.
class MemoryFile {
 public:
  explicit MemoryFile(at::Tensor bytes);
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile();

  std::string path() const { return "/proc/self/fd/" + std::to_string(descriptor_); }

 private:
  int descriptor_;
};

}  // namespace scriptoptim
