#include "data/paths.h"

#include <algorithm>
#include <filesystem>

#include "common/artifact.h"
#include "common/input_error.h"
#include "embed/atomic_file.h"

namespace scriptoptim {
namespace {

// All but what is known to lie beside data. So a shard with an odd name is read or refused, and never lost.
bool is_shard_name(const std::filesystem::path& path) {
  constexpr std::string_view kBeside[] = {".json", ".md",  ".txt", ".yaml",  ".yml",
                                          ".py",   ".log", ".crc", ".sha256"};
  const std::string name = path.filename(), extension = path.extension();
  if (extension.empty() && (name.starts_with('_') || name == "README" || name == "LICENSE")) return false;
  return !name.starts_with('.') && std::ranges::count(kBeside, extension) == 0;
}

std::vector<std::string> shards_in(const std::string& folder) {
  std::vector<std::string> shards;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    if (std::error_code dangling; is_shard_name(entry.path()) && !entry.is_directory(dangling))
      shards.push_back(entry.path());
  }
  if (error) throw InputError("cannot read " + folder + ": " + error.message());
  if (shards.empty())
    throw InputError(folder +
                     " is a folder with no safetensors or torch.save file; folders in it are not searched");
  std::ranges::sort(shards);
  return shards;
}

}  // namespace

std::vector<std::string> shard_paths(const std::vector<std::string>& paths) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    std::error_code missing;
    for (const std::string& file :
         std::filesystem::is_directory(path, missing) ? shards_in(path) : std::vector{path})
      files.push_back(file);
  }
  return files;
}

void check_output(const Flags& flags, const std::string& flag) {
  const std::string out = flags.required(flag);
  std::error_code missing;
  const std::filesystem::path target = destination_of(out, missing);
  for (const std::string input : {"--data", "--eval"}) {
    for (const std::string& path : shard_paths(flags.texts(input))) {
      if (std::filesystem::equivalent(out, path, missing))
        throw InputError(flag + " " + out + " would overwrite the file given as " + input);
    }
    for (const std::string& path : flags.texts(input)) {
      if (is_shard_name(target) && std::filesystem::equivalent(target.parent_path(), path, missing))
        throw InputError(flag + " " + out + " would become a shard of the folder given as " + input);
    }
  }
  check_writable(out);
}

void check_apart(const Flags& flags, const std::string& flag, const std::string& path,
                 const std::string& what) {
  const std::string out = flags.required(flag);
  if (std::error_code error; destination_of(out, error) == destination_of(path, error) && !error)
    throw InputError(flag + " " + out + " would overwrite " + what);
}

}  // namespace scriptoptim
