// --set [GROUP.]OPTION=VALUE
#pragma once

#include <map>
#include <string>
#include <vector>

#include "embed/optimizer.h"

namespace scriptoptim {

// Values by "GROUP.OPTION".
using Settings = std::map<std::string, double>;

// What the flags ask of each group. A later flag wins. Throws InputError.
Settings settings_of(const Optimizer& job, const std::vector<std::string>& flags);

// Applies those of `wanted` that are not in `applied`, and adds them to it. So a resumed run that has the
// same flags goes on from where its schedule has taken the options. Throws InputError.
void apply_settings(Optimizer& job, const Settings& wanted, Settings& applied);

}  // namespace scriptoptim
