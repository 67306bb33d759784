// Names a rule by its mathematics, as _native/fingerprint.py does.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <string>

namespace scriptoptim {

std::string fingerprint(const torch::jit::Module& engine);

}  // namespace scriptoptim
