#include "embed/atomic_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace scriptoptim {

AtomicFile::AtomicFile(const std::string& path) : name_(path) {
  // Through a symbolic link, replace the file and keep the link.
  std::error_code error;
  target_ = std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  if (error) fail(error.message());
  if (!target_.has_filename()) fail("it names no file");
  struct stat old{};
  const bool replaces = ::stat(target_.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode))
    fail(S_ISDIR(old.st_mode) ? "it is a folder" : "it is not a regular file");
  if (replaces && ::access(target_.c_str(), W_OK) != 0) fail(std::strerror(errno));
  partial_ = target_.parent_path() / ("." + target_.filename().string() + ".partial");
  open_partial();
  if (replaces) ::fchmod(descriptor_, old.st_mode & 0777);
}

// The name is fixed, so that a killed writer leaves one file, which the next reuses.
// A lock keeps writers apart.
void AtomicFile::open_partial() {
  while (true) {
    descriptor_ = ::open(partial_.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor_ < 0) fail(std::strerror(errno));
    while (::flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
    }
    struct stat held{};
    struct stat named{};
    // The writer that held the lock may have renamed or removed this file.
    if (::fstat(descriptor_, &held) == 0 && ::stat(partial_.c_str(), &named) == 0 &&
        held.st_ino == named.st_ino)
      break;
    ::close(descriptor_);
  }
  if (::ftruncate(descriptor_, 0) != 0) write_error_ = errno;
}

AtomicFile::~AtomicFile() {
  if (!committed_) ::unlink(partial_.c_str());
  ::close(descriptor_);
}

// A failure waits for commit(): torch's archive writer would throw it from a destructor.
std::streamsize AtomicFile::xsputn(const char* data, std::streamsize size) {
  for (std::streamsize done = 0; done < size && write_error_ == 0;) {
    const ssize_t written = ::write(descriptor_, data + done, size - done);
    if (written >= 0) {
      done += written;
    } else if (errno != EINTR) {
      write_error_ = errno;
    }
  }
  return size;
}

AtomicFile::int_type AtomicFile::overflow(int_type letter) {
  const char byte = traits_type::to_char_type(letter);
  if (letter != traits_type::eof()) xsputn(&byte, 1);
  return traits_type::not_eof(letter);
}

void AtomicFile::commit() {
  if (write_error_ != 0) fail(std::strerror(write_error_));
  if (::fsync(descriptor_) != 0 || ::rename(partial_.c_str(), target_.c_str()) != 0)
    fail(std::strerror(errno));
  committed_ = true;
  // The new name lasts only once its folder is flushed too. Not every file system can do that.
  const int folder = ::open(target_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  const int error = ::fsync(folder) == 0 ? 0 : errno;
  ::close(folder);
  if (error != 0 && error != EINVAL && error != ENOTSUP) fail(std::strerror(error));
}

void AtomicFile::fail(const std::string& cause) const {
  throw std::runtime_error("cannot write " + name_ + ": " + cause);
}

}  // namespace scriptoptim
