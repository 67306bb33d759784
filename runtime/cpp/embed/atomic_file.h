#pragma once

#include <filesystem>
#include <streambuf>
#include <string>

namespace scriptoptim {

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
  void open_partial();
  [[noreturn]] void fail(const std::string& cause) const;

  std::string name_;
  std::filesystem::path target_;
  std::filesystem::path partial_;
  int descriptor_ = -1;
  int write_error_ = 0;
  bool committed_ = false;
};

}  // namespace scriptoptim
