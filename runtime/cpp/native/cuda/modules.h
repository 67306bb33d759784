// The devices and the compiled kernels, which a process's engines share, and processes through the cache.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "native/cuda/driver.h"
#include "native/sealed_file.h"

namespace scriptoptim::native::cuda {

// Four bits for each stream: its format, and whether it is rounded at random. Above them is one more than the
// form's number for the kernels of passes.cuh, or 0 for those of update.cuh.
using Variant = Word;
constexpr int kFormShift = 4 * kMaxStreams;
// The variant that has the kernels of measure.cuh.
constexpr Variant kMeasuring = 0;

struct Module {
  void* update = nullptr;
  void* rows = nullptr;
  void* square = nullptr;
  void* judge = nullptr;
  void* prepare = nullptr;
  void* refine = nullptr;
  void* pass = nullptr;
  void* total = nullptr;
  void* reduce = nullptr;
  void* fold = nullptr;
  void* gather = nullptr;
};

// Its functions throw std::runtime_error, and what they return lives as long as the process.
class Modules {
 public:
  static const Device& device(const std::string& emulator, int index) {
    Modules& all = instance();
    const std::lock_guard lock(all.mutex_);
    const Driver& driver = all.drivers_.try_emplace(emulator, emulator).first->second;
    return all.devices_.try_emplace({emulator, index}, driver, index).first->second;
  }

  static const Module& module(const Device& device, const Kernel& kernel, Variant variant,
                              const std::string& folder) {
    Modules& all = instance();
    const std::lock_guard lock(all.mutex_);
    const auto key = std::make_tuple(&device, &kernel, variant);
    const auto found = all.modules_.find(key);
    return found != all.modules_.end() ? found->second
                                       : all.modules_[key] = load(device, kernel, variant, folder);
  }

 private:
  static Modules& instance() {
    static Modules& all = *new Modules;
    return all;
  }

  static Module load(const Device& device, const Kernel& kernel, Variant variant, const std::string& folder) {
    const Queue queue(device);
    if (queue.capturing())
      throw std::runtime_error("it is not loaded yet, and cannot be during a capture: take one step before");
    std::string source = kernel.cuda_source;
    if (variant != kMeasuring)
      source = "#define SCRIPTOPTIM_FORMATS " + std::to_string(variant) + "ULL\n" + source;
    const std::string name = c10::sha1(device.driver.nvrtc_version() + source).str();
    const std::string path = folder + name + "-" + device.architecture + ".cubin";
    std::optional<std::string> cubin = read_sealed(path);
    if (!cubin) write_sealed(path, cubin.emplace(device.driver.compile(source, device.architecture)));
    void* loaded = queue.load(*cubin);
    if (variant >> kFormShift) {
      return {.refine = queue.find(loaded, "so_refine"),
              .pass = queue.find(loaded, "so_pass"),
              .total = queue.find(loaded, "so_total"),
              .reduce = queue.find(loaded, "so_reduce"),
              .fold = queue.find(loaded, "so_fold"),
              .gather = queue.find(loaded, "so_gather")};
    }
    if (variant != kMeasuring)
      return {.update = queue.find(loaded, "so_update"), .rows = queue.find(loaded, "so_rows")};
    return {.square = queue.find(loaded, "so_square"),
            .judge = queue.find(loaded, "so_judge"),
            .prepare = queue.find(loaded, "so_prepare")};
  }

  std::mutex mutex_;
  std::map<std::string, Driver> drivers_;
  std::map<std::pair<std::string, int>, Device> devices_;
  std::map<std::tuple<const Device*, const Kernel*, Variant>, Module> modules_;
};

}  // namespace scriptoptim::native::cuda
