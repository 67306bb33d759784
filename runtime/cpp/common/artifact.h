// How every command opens its artifact. These throw InputError.
#pragma once

#include <string>

#include "common/flags.h"
#include "embed/optimizer.h"

namespace scriptoptim {

c10::Device device_of(const Flags& flags);

// Loads `path` as --kernel and --device say, and applies --threads. Notes a fall-back to the portable kernel.
Optimizer load_artifact(const std::string& path, const Flags& flags, bool quiet = false);

// Finds out now, not at the first checkpoint, whether `path` can be written. Changes nothing.
void check_writable(const std::string& path);

}  // namespace scriptoptim
