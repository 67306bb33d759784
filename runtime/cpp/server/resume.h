#pragma once

#include <string>

#include "embed/optimizer.h"

namespace scriptoptim::server {

// Throws InputError unless `resumed`, from the file `checkpoint`, is the artifact at `path` some steps later.
// Another would be served in that one's place, with no sign of it.
void check_is_checkpoint_of(const std::string& path, const Optimizer& resumed, const std::string& checkpoint);

}  // namespace scriptoptim::server
