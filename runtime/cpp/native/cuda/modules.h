// The devices and the compiled kernels, which a process's engines share, and processes through the cache.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "native/cuda/driver.h"
#include "native/sealed_file.h"

namespace scriptoptim::native::cuda {

// What a module is compiled for. The default one has the kernels of measure.cuh, which serve every format.
struct Variant {
  Word formats = 0;  // Four bits for each stream: its format, and whether it is rounded at random.
  int form = -1;     // For the kernels of passes.cuh. Otherwise it has those of update.cuh.
  bool sparse = false;

  auto operator<=>(const Variant&) const = default;

  std::string macros() const {
    if (formats == 0) return "";
    return "#define SCRIPTOPTIM_FORMATS " + std::to_string(formats) + "ULL\n#define SCRIPTOPTIM_FORM " +
           std::to_string(form) + "\n#define SCRIPTOPTIM_SPARSE " + std::to_string(sparse) + "\n";
  }
};

struct Module {
  void* update = nullptr;
  void* square = nullptr;
  void* judge = nullptr;
  void* prepare = nullptr;
  void* enter = nullptr;
  void* pass = nullptr;
  void* total = nullptr;
  void* reduce = nullptr;
  void* finish = nullptr;
  void* gather = nullptr;
};

// Its functions throw std::runtime_error, and what they return lives as long as the process.
class Modules {
 public:
  static const Device& device(int index) {
    static const Driver driver;
    Modules& all = instance();
    const std::lock_guard lock(all.mutex_);
    return all.devices_.try_emplace(index, driver, index).first->second;
  }

  // A module that has just been compiled must pass `trial`, which alone gets it meanwhile. Only then does it
  // go into the cache, in `folder`.
  static const Module& module(const Device& device, const Kernel& kernel, const Variant& variant,
                              const std::string& folder, const std::function<void()>& trial) {
    Modules& all = instance();
    const std::lock_guard lock(all.mutex_);
    const auto key = std::make_tuple(&device, &kernel, variant);
    if (const auto found = all.modules_.find(key); found != all.modules_.end()) return found->second;

    const Queue queue(device);
    if (queue.capturing())
      throw std::runtime_error("it is not loaded yet, and cannot be during a capture: take one step before");
    const std::string source = variant.macros() + kernel.cuda_source;
    const std::string name = c10::sha1(device.driver.nvrtc_version() + source).str();
    const std::string path = folder + name + "-" + device.architecture + ".cubin";
    const std::optional<std::string> cached = read_sealed(path);
    const std::string binary = cached ? *cached : device.driver.compile(source, device.architecture);
    const Module& module = all.modules_[key] = functions_of(queue, queue.load(binary), variant);
    if (cached) return module;
    try {
      trial();
    } catch (...) {
      all.modules_.erase(key);
      throw;
    }
    write_sealed(path, binary);
    return module;
  }

 private:
  static Modules& instance() {
    static Modules& all = *new Modules;
    return all;
  }

  static Module functions_of(const Queue& queue, void* loaded, const Variant& variant) {
    const auto find = [&](const char* name) { return queue.find(loaded, name); };
    if (variant.formats == 0)
      return {.square = find("so_square"), .judge = find("so_judge"), .prepare = find("so_prepare")};
    if (variant.form < 0) return {.update = find(variant.sparse ? "so_rows" : "so_update")};
    return {.prepare = find("so_prepare"),
            .enter = find("so_enter"),
            .pass = find("so_pass"),
            .total = find("so_total"),
            .reduce = find("so_reduce"),
            .finish = find("so_finish"),
            .gather = find("so_gather")};
  }

  std::recursive_mutex mutex_;
  std::map<int, Device> devices_;
  std::map<std::tuple<const Device*, const Kernel*, Variant>, Module> modules_;
};

}  // namespace scriptoptim::native::cuda
