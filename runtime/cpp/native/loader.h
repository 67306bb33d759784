// Loads a kernel's file, and tries it before anything depends on it.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "native/cpu/job.h"
#include "native/sealed_file.h"
#include "native/store.h"

namespace scriptoptim::native {

// Steps a run of ones in each format, and checks what holds for any rule: the sum of squares, that equal
// elements stay equal through whole registers and the tail, and that nothing is written past the end.
inline bool passes_trial(const Kernel& kernel) {
  if (count_names(kernel.scalars) > kMaxScalars) return true;  // No batch takes it, so it never runs.
  constexpr Index kCount = 83;
  const std::vector<double> options(count_names(kernel.options), 0.5);
  Given given{options.data(), 1, 1, {}};
  std::fill_n(given.scalars, kMaxScalars, 0.5);
  const Rank* rank = kernel.ranks;
  while (!rank->form) ++rank;
  const auto passes = [&](Format format, std::uint64_t bits) {
    // Compared as bits, since a rule may give NaN. Every machine that this runs on is little-endian.
    const Index size = size_of(format);
    alignas(double) char runs[kMaxStreams][(kCount + 1) * sizeof(double)];
    Streams streams{};
    for (int s = 0; s < kMaxStreams; ++s) {
      for (Index i = 0; i <= kCount; ++i) std::memcpy(runs[s] + i * size, &bits, size);
      if (s == kMaster) continue;
      streams.data[s] = runs[s];
      streams.format[s] = format;
    }
    cpu::Job job(kernel, *rank->form, given, streams, {{1, 1, kCount}});
    if (kernel.update) {
      kernel.update(job.prepare(), streams, 0, kCount);
    } else {
      job.run(false);
    }
    for (int s = 0; s < kMaxStreams; ++s) {
      const bool is_even = rank->shapes[s] || std::memcmp(runs[s], runs[s] + size, (kCount - 1) * size) == 0;
      if (!is_even || std::memcmp(runs[s] + kCount * size, &bits, size) != 0) return false;
    }
    return kernel.sum_of_squares(streams.data[kGrad], format, 0, kCount) == kCount;
  };
  return passes(Format::kFloat, 0x3F800000) && passes(Format::kDouble, 0x3FF0000000000000) &&
         passes(Format::kBFloat16, 0x3F80) && passes(Format::kHalf, 0x3C00);
}

// Never unloaded: an engine may use it until the process ends. Throws std::runtime_error.
inline const Kernel& load_kernel(const std::string& path) {
  static std::mutex mutex;
  static std::map<std::string, const Kernel*> loaded;
  const std::lock_guard lock(mutex);
  const Kernel*& kernel = loaded[path];
  if (kernel) return *kernel;
  const auto failure = [&](const std::string& cause) {
    return std::runtime_error("cannot load the native kernel " + path + ": " + cause);
  };
  // The loader would map a file that is cut short, and the process die of SIGBUS.
  if (!read_sealed(path)) throw failure("it is damaged or cannot be read");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "scriptoptim_kernel") : nullptr;
  if (!entry) throw failure(dlerror());
  const Kernel* found = reinterpret_cast<const Kernel* (*)()>(entry)();
  if (!passes_trial(*found)) throw failure("it computes wrongly");
  return *(kernel = found);
}

}  // namespace scriptoptim::native
