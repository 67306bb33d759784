#pragma once

#include <string_view>

namespace scriptoptim {

enum class FileFormat { Safetensors, TorchSave };

// By the file's first bytes. For a format that users keep data in, the error says how to convert it.
FileFormat format_of(std::string_view file, std::string_view name);

}  // namespace scriptoptim
