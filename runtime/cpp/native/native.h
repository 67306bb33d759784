// What the native library offers to its hosts.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>

namespace scriptoptim::native {

// What becomes of CUDA parameters. _native/kernels.py passes these numbers.
enum class Gpu {
  kPortable,    // The portable kernel steps them.
  kIfPossible,  // The CUDA kernel does. If it fails, a warning says why and the portable kernel goes on.
  kRequired,    // The CUDA kernel does. If it fails, so does the step.
};

// Until the CUDA kernel has passed on a real GPU, only those who ask for it get it. As in _native/kernels.py.
constexpr Gpu kGpuUnlessAsked = Gpu::kPortable;

// Makes `engine`, the object of an engine module, step on the kernel in the shared library at `path`.
// Saving the module never saves the kernel. Throws std::runtime_error if it does not load or fails its trial.
__attribute__((visibility("default"))) void attach(const c10::IValue& engine, const std::string& path,
                                                   Gpu gpu);

}  // namespace scriptoptim::native
