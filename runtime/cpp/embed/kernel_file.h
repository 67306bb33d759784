#pragma once

#include <filesystem>
#include <string>

#include "native/native.h"

namespace scriptoptim {

// That of the native library. Kernels and rules lie in it, so they move with it.
std::filesystem::path library_folder();

// Attaches the widest kernel for the rule with this fingerprint that loads on this CPU.
// Throws std::runtime_error if none has been built, or none loads.
void attach_best_kernel(const c10::IValue& engine, const std::string& fingerprint, native::Gpu gpu);

}  // namespace scriptoptim
