#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <filesystem>
#include <streambuf>
#include <string>

namespace scriptoptim {

// The absolute path that a write to `path` reaches, through links whose target may not exist yet.
std::filesystem::path destination_of(const std::string& path, std::error_code& error);

// A file that replaces `path` whole or not at all. Throws std::runtime_error, with a message that names
// `path`. Making one and dropping it shows whether `path` can be written, and changes nothing.
class AtomicFile : public std::streambuf {
 public:
  explicit AtomicFile(const std::string& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile() override;

  // Flushes what was written to disk and puts it in place, or throws the first write's failure.
  void commit();

 private:
  std::streamsize xsputn(const char* data, std::streamsize size) override;
  int_type overflow(int_type letter) override;
  pos_type seekpos(pos_type to, std::ios_base::openmode) override {
    return ::lseek(descriptor_, to, SEEK_SET);
  }
  void open_partial(mode_t mode);
  [[noreturn]] void fail(const std::string& cause) const;

  std::string name_;
  std::filesystem::path target_;
  std::filesystem::path partial_;
  int descriptor_ = -1;
  int write_error_ = 0;
  bool committed_ = false;
};

}  // namespace scriptoptim
