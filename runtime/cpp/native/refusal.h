#pragma once

#include <torch/csrc/jit/runtime/jit_exception.h>

#include <string>

namespace scriptoptim::native {

// Reaches every host as a RuntimeError raised in script does.
[[noreturn]] inline void refuse(const std::string& message) {
  throw torch::jit::JITException(message, "builtins.RuntimeError", message);
}

}  // namespace scriptoptim::native
