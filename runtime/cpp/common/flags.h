#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace scriptoptim {

// A command's arguments: one file, and flags as `--name value` or `--name=value`. Throws InputError.
class Flags {
 public:
  // `file_name` is what the usage calls the file. `valued` flags take a value and `switches` do not.
  // --kernel, --device and --threads, which load_artifact reads, are always known.
  Flags(const std::vector<std::string>& args, const std::string& file_name, std::vector<std::string> valued,
        const std::vector<std::string>& switches = {});

  const std::string& file() const { return file_; }
  bool has(const std::string& flag) const { return values_.contains(flag); }
  // Of a flag that is given more than once, texts() has every value, and the others take the last.
  std::vector<std::string> texts(const std::string& flag) const;
  std::optional<std::string> text(const std::string& flag) const;
  std::string required(const std::string& flag) const;
  // The first of `choices` is the default.
  std::string choice(const std::string& flag, const std::vector<std::string>& choices) const;
  int64_t integer(const std::string& flag, int64_t fallback, int64_t least,
                  int64_t most = std::numeric_limits<int64_t>::max()) const;

 private:
  std::string file_;
  std::map<std::string, std::vector<std::string>> values_;
};

}  // namespace scriptoptim
