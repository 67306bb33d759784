#pragma once

#include <dlfcn.h>
#include <torch/version.h>

#include <cstdint>
#include <string>

#include "embed/optimizer.h"

namespace scriptoptim {

// An application may bring its own libtorch, whose classes differ from one version to the next.
inline void check_libtorch() {
  const auto ask = reinterpret_cast<uint64_t (*)()>(::dlsym(RTLD_DEFAULT, "aoti_torch_abi_version"));
  const uint64_t found = ask ? ask() >> 40 : 0;
  if (found == (TORCH_VERSION_MAJOR << 16 | TORCH_VERSION_MINOR << 8 | TORCH_VERSION_PATCH)) return;
  const auto part = [&](int shift) { return std::to_string(found >> shift & 0xFF); };
  throw Error("this scriptoptim is for libtorch " TORCH_VERSION ", but the program has loaded " +
              (ask ? part(16) + "." + part(8) + "." + part(0) : "an older one") +
              ": build scriptoptim with that torch");
}

}  // namespace scriptoptim
