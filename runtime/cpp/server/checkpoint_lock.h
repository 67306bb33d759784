#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "common/input_error.h"
#include "embed/atomic_file.h"

namespace scriptoptim::server {

// Keeps two servers from writing one checkpoint, where each would replace the other's parameters.
// Every checkpoint is a new file, so the lock is on one byte of the folder, chosen by the file's name.
class CheckpointLock {
 public:
  explicit CheckpointLock(const std::string& path) {
    std::error_code checked_before;
    const auto file = destination_of(path, checked_before);
    folder_ = ::open(file.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct flock byte{};
    byte.l_start = static_cast<off_t>(std::hash<std::string>()(file.filename()) >> 2);
    byte.l_len = 1;
    // A folder takes read locks only, so take one and ask whether anyone else has.
    byte.l_type = F_RDLCK;
    ::fcntl(folder_, F_OFD_SETLK, &byte);
    byte.l_type = F_WRLCK;
    if (::fcntl(folder_, F_OFD_GETLK, &byte) == 0 && byte.l_type != F_UNLCK) {
      ::close(folder_);
      throw InputError("another server is writing " + path + "; give each its own --checkpoint");
    }
  }
  CheckpointLock(const CheckpointLock&) = delete;
  ~CheckpointLock() { ::close(folder_); }

 private:
  int folder_;
};

}  // namespace scriptoptim::server
