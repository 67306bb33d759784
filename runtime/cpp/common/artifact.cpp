#include "common/artifact.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "common/input_error.h"
#include "common/output.h"
#include "embed/atomic_file.h"
#include "embed/gpu_backend.h"

namespace scriptoptim {

c10::Device device_of(const Flags& flags) {
  std::string name = flags.text("--device").value_or("cpu");
  if (name == "cpu") return c10::kCPU;
  // Under torchrun, each of a machine's ranks takes its own GPU.
  if (const char* rank = std::getenv("LOCAL_RANK"); rank && name == "cuda") name += c10::str(":", rank);
  load_gpu_backend();
  const c10::Device device = as_input_error([&] { return c10::Device(name); }, "--device " + name + ": ");
  if (device.is_meta()) throw InputError("--device meta holds no values");
  try {
    return at::empty({1}, device).device();
  } catch (const c10::NotImplementedError&) {
    throw InputError("--device " + name + " is not available: this libtorch has no support for it");
  } catch (const std::exception& error) {
    throw InputError("--device " + name + " is not available: " + message_of(error));
  }
}

Optimizer load_artifact(const std::string& path, const Flags& flags, bool quiet) {
  const std::string kernel = flags.choice("--kernel", {"auto", "native", "portable"});
  const LoadOptions options{kernel == "auto"     ? Kernel::Auto
                            : kernel == "native" ? Kernel::Native
                                                 : Kernel::Portable,
                            device_of(flags)};
  if (flags.has("--threads")) at::set_num_threads(static_cast<int>(flags.integer("--threads", 0, 1, 4096)));
  Optimizer optimizer = as_input_error([&] { return Optimizer(path, options); });
  if (!quiet && !optimizer.fallback_reason().empty())
    note((optimizer.kernel() == "native" ? "running in part portable; " : "running portable; ") +
         optimizer.fallback_reason());
  return optimizer;
}

void check_writable(const std::string& path) {
  as_input_error([&] { AtomicFile probe(path); });
}

}  // namespace scriptoptim
