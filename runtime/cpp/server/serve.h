#pragma once

#include <string>
#include <vector>

namespace scriptoptim::server {

// `scriptoptim-run serve`. Takes the arguments after the command, and returns the exit status.
int serve(const std::vector<std::string>& args);

}  // namespace scriptoptim::server
