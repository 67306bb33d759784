// What the native library offers to its hosts.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>

namespace scriptoptim::native {

// Whether CUDA tensors get the CUDA kernel. _native/kernels.py passes these numbers.
enum class Gpu {
  kNever,       // They are left to the portable kernel.
  kIfPossible,  // If it cannot be had, a warning says why, and the portable kernel goes on.
  kRequired,    // If it cannot be had, the step fails.
};

// Makes `module`, the object of one of an engine's parts, step on the kernel in the shared library at `path`.
// CUDA kernels are kept in `folder`. Saving the module never saves the kernel. Throws std::runtime_error if
// it does not load or fails its trial.
[[gnu::visibility("default")]] void attach(const c10::IValue& module, const std::string& path,
                                           const std::string& folder, Gpu gpu);

// Makes a module's lock sleep instead of spinning. Nobody may hold it meanwhile.
[[gnu::visibility("default")]] void attach_mutex(const c10::IValue& owner);

// See recycling.h.
[[gnu::visibility("default")]] void recycle(bool on, bool keeps);

}  // namespace scriptoptim::native
