// Reads an artifact's `describe()`, which every format has.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "embed/optimizer.h"
#include "formats/json.h"

namespace scriptoptim {

struct Description {
  // Each value as it is written.
  using Fields = std::map<std::string, std::string>;

  explicit Description(const Optimizer& artifact) : fields(fields_of(artifact.describe())) {
    JsonReader reader(fields.at("groups"));
    reader.array([&] {
      const Fields group = fields_of(reader.verbatim());
      group_sizes.push_back(std::stoll(group.at("params")));
      options.push_back(fields_of(group.at("options")));
    });
  }

  static Fields fields_of(std::string_view object) {
    Fields found;
    JsonReader reader(object);
    reader.object([&](const std::string& key) { found[key] = reader.verbatim(); });
    return found;
  }

  const Fields fields;
  std::vector<int64_t> group_sizes;
  std::vector<Fields> options;
};

}  // namespace scriptoptim
