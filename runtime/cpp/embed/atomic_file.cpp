#include "embed/atomic_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace scriptoptim {

std::filesystem::path destination_of(const std::string& path, std::error_code& error) {
  namespace fs = std::filesystem;
  fs::path target = fs::weakly_canonical(fs::absolute(path, error), error);
  // That stops at a link to nothing. It reports a circle of links, so this ends.
  for (std::error_code missing; !error && fs::is_symlink(target, missing);)
    target = fs::weakly_canonical(target.parent_path() / fs::read_symlink(target, error), error);
  return target;
}

AtomicFile::AtomicFile(const std::string& path) : name_(path) {
  // Through a symbolic link, replace the file and keep the link.
  std::error_code error;
  target_ = destination_of(path, error);
  if (error) fail(error.message());
  if (!target_.has_filename()) fail("it names no file");
  struct stat old{};
  const bool replaces = ::stat(target_.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode))
    fail(S_ISDIR(old.st_mode) ? "it is a folder" : "it is not a regular file");
  if (replaces && ::access(target_.c_str(), W_OK) != 0) fail(std::strerror(errno));
  constexpr size_t kLongestStem = 200;
  partial_ = target_.parent_path() / ("." + target_.filename().string().substr(0, kLongestStem) + ".partial");
  open_partial(replaces ? 0600 : 0666);
  if (!replaces) return;
  // Only a member can give a file to a group. Failing that, the old group's rights must not pass to ours.
  const bool same_group = ::fchown(descriptor_, static_cast<uid_t>(-1), old.st_gid) == 0;
  ::fchmod(descriptor_, old.st_mode & (same_group ? 0777 : 0707 | (old.st_mode & 07) << 3));
}

// The name is fixed, so that a killed writer leaves one file, which the next removes.
// A lock keeps writers apart.
void AtomicFile::open_partial(mode_t mode) {
  while (true) {
    descriptor_ = ::open(partial_.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, mode);
    if (descriptor_ < 0) fail(std::strerror(errno));
    while (::flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
    }
    struct stat held{};
    struct stat named{};
    // The writer that held the lock may have renamed or removed this file.
    if (::fstat(descriptor_, &held) == 0 && ::stat(partial_.c_str(), &named) == 0 &&
        held.st_ino == named.st_ino) {
      // What a killed writer has left may be open to other readers, or be opened by them already.
      if (held.st_size == 0 || ::unlink(partial_.c_str()) != 0) break;
    }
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
  if (error == EIO || error == ENOSPC || error == EDQUOT) fail(std::strerror(error));
}

void AtomicFile::fail(const std::string& cause) const {
  throw std::runtime_error("cannot write " + name_ + ": " + cause);
}

}  // namespace scriptoptim
