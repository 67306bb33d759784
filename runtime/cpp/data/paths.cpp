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
  if (shards.empty()) throw InputError(folder + " is a folder with no safetensors or torch.save file");
  std::ranges::sort(shards);
  return shards;
}

// A file in `folder`, at any depth, that could be a shard and is not at or under one of `named`.
std::optional<std::string> stray_shard(const std::filesystem::path& folder,
                                       const std::vector<std::string>& named) {
  std::error_code ignored;
  const auto is_named = [&](const std::filesystem::path& path) {
    return std::ranges::any_of(
        named, [&](const std::string& other) { return std::filesystem::equivalent(path, other, ignored); });
  };
  if (is_named(folder)) return std::nullopt;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (!is_shard_name(entry.path())) continue;
    if (!entry.is_directory(ignored) && !is_named(entry.path())) return entry.path();
    if (const auto found = stray_shard(entry.path(), named)) return found;
  }
  return std::nullopt;
}

}  // namespace

// Reading them could leak held-out rows into training, and passing over them could lose most of the data.
void check_subfolders(const Flags& flags) {
  std::vector<std::string> named = {flags.file()};
  for (const std::string flag : {"--data", "--eval", "--out", "--keep-best"})
    std::ranges::copy(flags.texts(flag), std::back_inserter(named));
  for (const std::string flag : {"--data", "--eval"}) {
    for (const std::string& path : flags.texts(flag)) {
      std::error_code ignored;
      for (const auto& entry : std::filesystem::directory_iterator(path, ignored)) {
        if (!is_shard_name(entry.path()) || !entry.is_directory(ignored)) continue;
        if (const auto stray = stray_shard(entry.path(), named)) {
          throw InputError(c10::str(flag, " ", path, " would leave out ", *stray,
                                    ", which is in a subfolder; give each folder of shards its own ", flag,
                                    ", or move it away"));
        }
      }
    }
  }
}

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
