// The files that a command reads and writes. These throw InputError.
#pragma once

#include <string>
#include <vector>

#include "common/flags.h"

namespace scriptoptim {

// `paths`, with each folder replaced by its shards in the order of their names.
std::vector<std::string> shard_paths(const std::vector<std::string>& paths);

// Refuses a folder of --data or --eval that has files in a subfolder, unless the flags name those too.
void check_subfolders(const Flags& flags);

// Refuses a value of `flag` that cannot be written, or that would change --data or --eval.
void check_output(const Flags& flags, const std::string& flag);

// Refuses a value of `flag` that is the file at `path`, which need not exist yet. `what` names that.
void check_apart(const Flags& flags, const std::string& flag, const std::string& path,
                 const std::string& what);

}  // namespace scriptoptim
