#pragma once

#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <stdexcept>
#include <string>
#include <string_view>

namespace scriptoptim {

// A file is no longer what it was when it was opened. Nothing was made of what has been read from it since.
class DataLost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A file's bytes, mapped for reading. They take none of the process's own memory, and no file descriptor.
// What the file loses meanwhile reads as zeros, so call the checks after reading. They throw DataLost.
class Mapping {
 public:
  // Throws InputError.
  explicit Mapping(const std::string& path);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::string_view bytes() const { return bytes_; }

  // That it has not been cut short. This needs no system call.
  void check_whole() const;
  // That nobody has written to it. A file that is renamed, replaced or removed stays as it was.
  void check_unwritten() const;

 private:
  static void on_bus_error(int number, siginfo_t* fault, void*);

  std::string path_;
  struct stat opened_{};
  std::string_view bytes_;
  // Some bytes of the last page, up to the last that is not 0, and a copy of them.
  std::string_view tail_;
  std::string first_tail_;
  std::atomic<bool> faulted_ = false;
};

}  // namespace scriptoptim
