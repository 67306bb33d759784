// A safetensors file is the length of a JSON header in 8 bytes, that header, and the tensors' bytes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/listing.h"

namespace scriptoptim {

// The entries come in the order of their names, and point into `file`.
Listing list_safetensors(std::string_view file);

struct Outline {
  std::string name;
  c10::ScalarType dtype;
  std::vector<int64_t> sizes;
};

// How to write a file of some tensors.
struct SafetensorsLayout {
  // The length and the header.
  std::string start;
  // Where in the file each tensor's bytes begin.
  std::vector<int64_t> offsets;
};

SafetensorsLayout lay_out_safetensors(const std::vector<Outline>& tensors);

}  // namespace scriptoptim
