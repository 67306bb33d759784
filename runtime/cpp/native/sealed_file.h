// A file in the cache ends in the SHA-1 of the rest, in hexadecimal, as _native/toolchain.py writes it.
#pragma once

#include <c10/util/hash.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace scriptoptim::native {

// The content, unless the file cannot be read or is damaged.
inline std::optional<std::string> read_sealed(const std::string& path) {
  constexpr std::size_t kSeal = 40;
  std::ostringstream buffer;
  buffer << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string all = buffer.str();
  if (all.size() < kSeal) return std::nullopt;
  std::string content = all.substr(0, all.size() - kSeal);
  if (!all.ends_with(c10::sha1(content).str())) return std::nullopt;
  return content;
}

// A folder that cannot be written only costs the next process some time, so a failure is ignored.
inline void write_sealed(const std::string& path, const std::string& content) {
  const std::string partial = path + "." + std::to_string(::getpid()) + ".partial";
  std::ofstream(partial, std::ios::binary) << content << c10::sha1(content).str();
  if (std::rename(partial.c_str(), path.c_str()) != 0) std::remove(partial.c_str());
}

}  // namespace scriptoptim::native
