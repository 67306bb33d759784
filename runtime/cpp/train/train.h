#pragma once

#include <string>
#include <vector>

namespace scriptoptim {

// `scriptoptim-run train`. Takes the arguments after the command, and returns the exit status.
int train(const std::vector<std::string>& args);

}  // namespace scriptoptim
