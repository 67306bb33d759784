#pragma once

#include "train/settings.h"

namespace scriptoptim {

// Throws std::runtime_error unless the job, in which `settings` have changed this option, will step as one
// that was built with them.
void check_as_built(const Optimizer& job, int64_t group, const std::string& name, const Settings& settings);

}  // namespace scriptoptim
