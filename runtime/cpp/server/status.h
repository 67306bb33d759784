#pragma once

#include <string>
#include <vector>

namespace scriptoptim::server {

// `scriptoptim-run status`. Takes the arguments after the command, and returns the exit status.
int status(const std::vector<std::string>& args);

}  // namespace scriptoptim::server
