#pragma once

#include <string>
#include <string_view>

namespace scriptoptim {

// A file's bytes, mapped for reading. They take none of the process's own memory, and no file descriptor.
// If the file shrinks meanwhile, reading what is gone ends the process with a message and status 1.
class Mapping {
 public:
  // Throws InputError.
  explicit Mapping(const std::string& path);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

}  // namespace scriptoptim
