// Links the real NVRTC, as torch's own small library does, and has the driver's entry points as stubs. So the
// library's `Driver::compile` runs where there is no GPU.
#include "native/cuda/driver.h"

// Says what came of it.
extern "C" const char* compile(const char* source, int capability) {
  static std::string outcome;
  try {
    const scriptoptim::native::cuda::Driver driver;
    const std::string architecture = driver.architecture_for(capability);
    const std::string binary = driver.compile(source, architecture);
    const bool is_ptx = binary.find(".visible .entry") != binary.npos;
    outcome = (binary.starts_with("\177ELF") ? "a cubin for "
               : is_ptx                      ? "PTX for "
                                             : "nothing for ") +
              architecture;
  } catch (const std::exception& error) {
    outcome = error.what();
  }
  return outcome.c_str();
}

extern "C" {
int cuCtxPushCurrent_v2() { return 1; }
int cuCtxPopCurrent_v2() { return 1; }
int cuLaunchKernel() { return 1; }
int cuStreamIsCapturing() { return 1; }
int aoti_torch_get_current_cuda_stream() { return 1; }
}
