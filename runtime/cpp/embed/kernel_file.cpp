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

std::filesystem::path library_folder() {
  void* library = ::dlopen("libscriptoptim_native.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error("libscriptoptim_native.so is not loaded");
  link_map* loaded = nullptr;
  ::dlinfo(library, RTLD_DI_LINKMAP, &loaded);
  const std::filesystem::path path = loaded->l_name;
  ::dlclose(library);
  return path.lexically_normal().parent_path();
}

void attach_best_kernel(const c10::IValue& engine, const std::string& fingerprint, native::Gpu gpu) {
  const std::filesystem::path folder = library_folder() / "kernels";
  const std::vector<std::string> usable = capabilities();
  std::exception_ptr failure;
  for (const std::string& capability : usable) {
    const std::filesystem::path path = folder / (fingerprint + "-" + capability + ".so");
    if (std::error_code ignored; !exists(path, ignored)) continue;
    try {
      return native::attach(engine, path, folder / "", gpu);
    } catch (const std::runtime_error&) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
  throw std::runtime_error(folder.string() + " has none for this rule and this CPU (" + usable.front() +
                           "); `scriptoptim build ARTIFACT` makes it, if the rule can have one");
}

}  // namespace scriptoptim
