#include "embed/kernel_file.h"

#include <ATen/Version.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <vector>

namespace scriptoptim {
namespace {

// Kernels lie beside the native library, so they move with it.
std::filesystem::path kernel_folder() {
  void* library = ::dlopen("libscriptoptim_native.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error("libscriptoptim_native.so is not loaded");
  link_map* loaded = nullptr;
  ::dlinfo(library, RTLD_DI_LINKMAP, &loaded);
  const std::filesystem::path path = loaded->l_name;
  ::dlclose(library);
  return path.lexically_normal().parent_path() / "kernels";
}

// The instruction sets that this CPU runs, the widest first.
std::vector<std::string> capabilities() {
  std::string own = at::get_cpu_capability();
  std::ranges::transform(own, own.begin(), [](unsigned char letter) { return std::tolower(letter); });
  std::vector<std::string> all = {own};
  if (own == "avx512") all.emplace_back("avx2");
  if (own != "default") all.emplace_back("default");
  return all;
}

}  // namespace

std::string find_kernel(const std::string& fingerprint) {
  const std::filesystem::path folder = kernel_folder();
  const std::vector<std::string> usable = capabilities();
  for (const std::string& capability : usable) {
    const std::filesystem::path path = folder / (fingerprint + "-" + capability + ".so");
    if (std::error_code ignored; exists(path, ignored)) return path;
  }
  throw std::runtime_error(folder.string() + " has none for this rule and this CPU (" + usable.front() +
                           "); `scriptoptim build ARTIFACT` makes it, if the rule is elementwise");
}

}  // namespace scriptoptim
