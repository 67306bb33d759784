#pragma once

#include <string>

namespace scriptoptim {

// The path of the best kernel for the rule with this fingerprint that this CPU can run.
// Throws std::runtime_error if none has been built.
std::string find_kernel(const std::string& fingerprint);

}  // namespace scriptoptim
