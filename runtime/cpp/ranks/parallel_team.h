#pragma once

#include <memory>

#include "ranks/team.h"

namespace scriptoptim {

// The team of all ranks if the environment names several, once they have met; else a team of one.
std::unique_ptr<Team> join_team();

}  // namespace scriptoptim
