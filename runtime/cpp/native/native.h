// What the native library offers to its hosts.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>

namespace scriptoptim::native {

// What a step does if the CUDA kernel cannot be had. _native/kernels.py passes these numbers.
enum class Gpu {
  kIfPossible,  // A warning says why, and the portable kernel goes on.
  kRequired,    // It fails.
};

// Makes `module`, the object of one of an engine's parts, step on the kernel in the shared library at `path`.
// Saving the module never saves the kernel. Throws std::runtime_error if it does not load or fails its trial.
__attribute__((visibility("default"))) void attach(const c10::IValue& module, const std::string& path,
                                                   Gpu gpu);

}  // namespace scriptoptim::native
