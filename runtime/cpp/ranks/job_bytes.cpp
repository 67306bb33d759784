#include "ranks/job_bytes.h"

#include <ATen/ops/empty.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace scriptoptim {

at::Tensor read_bytes(const std::string& path) {
  const at::Tensor bytes = at::empty({static_cast<int64_t>(std::filesystem::file_size(path))}, at::kByte);
  if (!std::ifstream(path, std::ios::binary).read(static_cast<char*>(bytes.data_ptr()), bytes.numel())) {
    throw std::runtime_error("cannot read " + path + " to send it to the other ranks");
  }
  return bytes;
}

MemoryFile::MemoryFile(at::Tensor bytes) : descriptor_(::memfd_create("job", MFD_CLOEXEC)) {
  std::ofstream file(path(), std::ios::binary);
  if (!file.write(static_cast<const char*>(bytes.data_ptr()), bytes.numel()).flush()) {
    ::close(descriptor_);
    throw std::runtime_error("cannot hold a copy of rank 0's job in memory");
  }
}

MemoryFile::~MemoryFile() { ::close(descriptor_); }

}  // namespace scriptoptim
