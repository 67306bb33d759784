#pragma once

#include <string>
#include <vector>

#include "embed/optimizer.h"

namespace scriptoptim {

// Of the start of a name, where the first one that fits counts. A `from` that begins with a dot fits
// anywhere.
struct Renaming {
  std::string from;
  std::string to;
};

// Writes a job's weights as safetensors, under the eager model's names, and returns their number. With
// `trainable`, only those that training may have changed.
size_t export_weights(const Optimizer& job, const std::string& path, bool trainable,
                      const std::vector<Renaming>& renamings);

}  // namespace scriptoptim
