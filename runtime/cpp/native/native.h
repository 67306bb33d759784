// What the native library offers to its hosts.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>

namespace scriptoptim::native {

// Makes `engine`, the object of an engine module, step on the kernel in the shared library at `path`.
// Saving the module never saves the kernel. Throws c10::Error if the library cannot be loaded.
__attribute__((visibility("default"))) void attach(const c10::IValue& engine, const std::string& path);

}  // namespace scriptoptim::native
