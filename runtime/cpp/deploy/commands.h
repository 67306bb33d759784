// The commands that use a trained job. Each takes the arguments after its name, and returns the exit status.
#pragma once

#include <string>
#include <vector>

namespace scriptoptim {

int run_eval(const std::vector<std::string>& args);
int run_predict(const std::vector<std::string>& args);
int run_export(const std::vector<std::string>& args);

}  // namespace scriptoptim
